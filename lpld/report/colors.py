"""Palettes that are distinguishable with color vision deficiency."""

import numpy as np

OKABE_ITO = ("#e69f00", "#56b4e9", "#009e73", "#f0e442", "#0072b2", "#d55e00", "#cc79a7")
PAUL_TOL = ("#332288", "#882255", "#bbbbbb")
CLASS_COLORS = OKABE_ITO + PAUL_TOL
LINE_COLORS = tuple(CLASS_COLORS[index] for index in (4, 5, 2, 6, 0, 1, 7, 8))  # legible on white
GRAY = "#6b7280"
# ColorBrewer's YlGnBu. Its luminance is monotonic, so it also works in grayscale.
COLORMAP = np.array([(255, 255, 217), (199, 233, 180), (65, 182, 196), (34, 94, 168), (8, 29, 88)])


def get_class_color(index: int) -> str:
    return CLASS_COLORS[index % len(CLASS_COLORS)]


def apply_colormap(fraction: float) -> str:
    """Light at 0 and dark at 1."""
    stops = np.linspace(0, 1, len(COLORMAP))
    return "#" + bytes(round(np.interp(fraction, stops, channel)) for channel in COLORMAP.T).hex()


def get_text_color(background: str) -> str:
    """Black or white, whichever has more contrast."""
    red, green, blue = bytes.fromhex(background[1:])
    luma = 0.2126 * red + 0.7152 * green + 0.0722 * blue
    return "#000000" if luma > 115 else "#ffffff"
