"""The report as HTML that needs no other file and runs no script."""

import base64
from collections.abc import Iterable
from html import escape

from gtrxl.study.tables import Table

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c1c1c; background: #fff;
       max-width: 84rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.6rem; margin-bottom: 0 } h2 { font-size: 1.15rem; margin: 2rem 0 .4rem }
p { color: #505050; max-width: 50rem; margin: .4rem 0 }
table { border-collapse: collapse; font-size: .87rem; font-variant-numeric: tabular-nums;
        border-block: 2px solid #1c1c1c; margin: .6rem 0 }
th { border-bottom: 1px solid #1c1c1c; vertical-align: bottom; text-align: left }
th, td { padding: .3rem .6rem }
td[style*=right] { white-space: nowrap } tbody tr:nth-child(even) { background: #f5f6f7 }
ul { background: #fff6e0; border-left: 4px solid #e69f00; padding: .6rem 1rem .6rem 2rem }
"""


def document(title: str, body: str) -> str:
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<link rel="icon" href="data:,"><title>{escape(title)}</title><style>{_STYLE}</style>'
        f"</head>\n<body><h1>{escape(title)}</h1>\n{body}</body></html>\n"
    )


def paragraph(text: str) -> str:
    return f"<p>{escape(text)}</p>\n"


def bullets(lines: Iterable[str]) -> str:
    items = "".join(f"<li>{escape(line)}</li>" for line in lines)
    return f"<ul>{items}</ul>\n" if items else ""


def table(title: str, caption: str, content: Table) -> str:
    return f'{_heading(title, caption)}<div style="overflow-x:auto">{content.html()}</div>\n'


def figure(title: str, caption: str, png: bytes) -> str:
    width = int.from_bytes(png[16:20]) // 2  # from the PNG's header; 150 dots to the inch
    return (
        f'{_heading(title, caption)}<img alt="{escape(title)}" width="{width}" '
        f'style="max-width:100%" src="data:image/png;base64,{base64.b64encode(png).decode()}">\n'
    )


def _heading(title: str, caption: str) -> str:
    return f"<h2>{escape(title)}</h2>\n{paragraph(caption)}"
