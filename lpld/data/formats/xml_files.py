"""Parses XML label files."""

import re
from codecs import BOM_UTF8
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from lpld.data.text import MAX_NESTING_DEPTH, create_nesting_error, create_parse_error, read_head

ENCODING_DECLARATION = re.compile(rb"""<\?xml[^>]*encoding\s*=\s*["']([\w.-]+)""")
FIRST_TAG = re.compile(r"<(?:[\w.-]+:)?([A-Za-z_][\w.-]*)")
COMMENT = re.compile(r"<!--.*?-->", re.DOTALL)


def read_root_tag(path: Path) -> str | None:
    """Return the lower-case name of the first element, even if the file is malformed after it."""
    match = FIRST_TAG.search(COMMENT.sub("", read_head(path)))
    return match[1].lower() if match else None


def parse_xml(path: Path, content: bytes) -> Element:
    """Parse `content`, and convert the tags to lower case without their namespace."""
    markup = content.removeprefix(BOM_UTF8).lstrip()  # the declaration must come first
    try:
        # Expat cannot decode multi-byte encodings such as GB2312, so Python decodes what is declared.
        declaration = ENCODING_DECLARATION.match(markup)
        root = ElementTree.fromstring(markup.decode(declaration[1].decode()) if declaration else markup)
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        stripped_lines = content.count(b"\n") - markup.count(b"\n")
        line = getattr(error, "position", [1])[0] + stripped_lines
        cause = f"is not valid XML ({str(error).partition(': line')[0]})"
        remedy = (
            "Correct the file. If the encoding is the cause, save it as UTF-8 without an <?xml ...?> line."
        )
        raise create_parse_error(path, line, cause, remedy) from error
    elements = list(root.iter())
    if len(elements) > MAX_NESTING_DEPTH and _exceeds_max_depth(root):
        raise create_nesting_error(path)
    all_tags = "".join({element.tag for element in elements})
    if "}" in all_tags or not all_tags.islower():
        for element in elements:
            element.tag = element.tag.rpartition("}")[2].lower()
    return root


def _exceeds_max_depth(root: Element) -> bool:
    level = [root]
    for _ in range(MAX_NESTING_DEPTH):
        level = [child for element in level for child in element]
        if not level:
            return False
    return True
