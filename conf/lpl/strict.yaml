# Fewer LPL, further from the HPL and from background.
tau_iou: 0.3
tau_bg: 0.9
tau_lc: 0.95
