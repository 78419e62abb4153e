"""The report as one page, with no script and no other file."""

from collections.abc import Sequence

from warpnet.profiler import svg, table, units
from warpnet.profiler.records import Pass

_TEMPLATE = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{{ title }}</title>
<style>
:root { color-scheme: light dark; --page: #f5f6f8; --card: #fff; --ink: #1f2328; --soft: #59636e; --line: #dfe3e8 }
@media (prefers-color-scheme: dark) {
  :root { --page: #0e1116; --card: #171b22; --ink: #e6edf3; --soft: #9ba6b2; --line: #2c333d }
}
body { margin: 0 auto; max-width: 1360px; padding: 28px 20px; background: var(--page); color: var(--ink);
       font: 14px/1.45 system-ui, sans-serif; font-variant-numeric: tabular-nums }
h1 { margin: 0; font-size: 24px; overflow-wrap: anywhere }
h2 { margin: 0; font-size: 18px }
h3 { margin: 26px 0 8px; font-size: 12px; letter-spacing: .06em; text-transform: uppercase; color: var(--soft) }
p { margin: 4px 0; color: var(--soft) }
a { color: inherit; margin-right: 16px }
section { margin: 20px 0; padding: 22px 24px; background: var(--card); border: 1px solid var(--line);
          border-radius: 10px }
dl { display: grid; grid-template-columns: repeat(auto-fit, minmax(170px, 1fr)); gap: 12px; margin: 16px 0 0 }
dl div { padding: 12px 14px; border: 1px solid var(--line); border-radius: 8px }
dt, dd { margin: 0; color: var(--soft); font-size: 13px }
dd b { display: block; color: var(--ink); font-size: 24px; font-weight: 600 }
.wide { overflow-x: auto }
svg { display: block; min-width: 820px; max-width: 1180px; color: var(--soft) }
table { width: 100%; border-collapse: collapse; font-size: 13px }
th, td { padding: 6px 8px; text-align: right; white-space: nowrap; border-bottom: 1px solid var(--line) }
th { color: var(--soft); font-weight: 500 }
tbody tr:hover { background: var(--page) }
tr > :is(:nth-child(2), :nth-child(3), :nth-child(10), :last-child) { text-align: left }
td:nth-child(2) { font-weight: 600; white-space: normal; min-width: 130px }
td:is(:first-child, :nth-child(3), :last-child) { color: var(--soft) }
td:last-child { white-space: normal; font: 12px ui-monospace, monospace }
td:nth-child(10) { color: var(--bound) }
td:nth-child(6) { min-width: 64px; --tint: color-mix(in srgb, var(--bound) 30%, transparent);
                  background: linear-gradient(var(--tint) 0 0) right / var(--time) 64% no-repeat }
{% for bound, colour in svg.COLOURS.items() %}.{{ bound }} { --bound: {{ colour }} }
{% endfor %}
</style>
</head>
<body>
<h1>{{ title }}</h1>
<p>{{ summary }}</p>
{% if passes | length > 1 %}
<nav><p>{% for part in passes %}<a href="#pass-{{ loop.index }}">{{ part.title }}</a> {% endfor %}</p></nav>
{% endif %}
{% for part in passes %}
<section id="pass-{{ loop.index }}">
<h2>{{ table.heading(part) }}</h2>
<p>{{ table.describe(part.ceilings) }}</p>
<dl>
{% if part.graph_seconds %}
<div><dt>Whole graph</dt><dd><b>{{ units.duration(part.graph_seconds) }}</b>
{{ "{:,.0f} tokens/s".format(part.tokens / part.graph_seconds) if part.tokens else "timed as one" }}</dd></div>
{% endif %}
<div><dt>Sum of ops</dt><dd><b>{{ units.duration(part.op_seconds) }}</b>
{{ units.counted(part.ops | sum(attribute="count"), "op") }}</dd></div>
<div><dt>Compute used</dt><dd><b>{{ units.percent(part.flop_utilisation) }}</b>
{{ units.amount(part.flops / part.seconds, "FLOP/s") }}</dd></div>
<div><dt>Bandwidth used</dt><dd><b>{{ units.percent(part.bandwidth_utilisation) }}</b>
{{ units.amount(part.bytes / part.seconds, "B/s") }}</dd></div>
</dl>
<h3>Ops</h3>
<div class="wide"><table>
<thead><tr>{% for name in table.HEADINGS %}<th>{{ name }}</th>{% endfor %}</tr></thead>
<tbody>
{% for row in part.rows %}
<tr class="{{ row.bound }}" style="--time: {{ (100 * row.count * row.seconds / part.op_seconds) | round(1) }}%">
{% for cell in table.cells(part, loop.index, row) %}<td>{{ cell }}</td>{% endfor %}</tr>
{% endfor %}
</tbody>
</table></div>
<h3>Roofline</h3>
<div class="wide">{{ svg.roofline(part) | safe }}</div>
<h3>Timeline</h3>
<div class="wide">{{ svg.timeline(part) | safe }}</div>
</section>
{% endfor %}
<p>FLOPs and bytes are the least that one run of an op needs for the live tokens. Ceilings are the best that WarpNet's
own ops reached on the device. An op whose data is still in a cache can pass 100% of the roofline.</p>
</body>
</html>
"""


def render(title: str, summary: str, passes: Sequence[Pass]) -> str:
    """The page. Every name is escaped: here by Jinja, and in the drawings by ElementTree."""
    from jinja2 import Environment, StrictUndefined

    template = Environment(autoescape=True, trim_blocks=True, undefined=StrictUndefined).from_string(_TEMPLATE)
    return template.render(title=title, summary=summary, passes=passes, svg=svg, table=table, units=units)
