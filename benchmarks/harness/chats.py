"""Chat prompts for speculation: some whose replies mostly repeat the prompt, and open ones."""

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_LETTER = """\
Dear Ms. Okafor,

Thank you for your order of twelve oak chairs. They will leave our workshop on Tuesday and should recieve their \
final coat of oil the day before. The driver will call you an hour before he arrives, and he can carry the \
chairs up one flight of stairs. If any of them is damaged on the way, please send us a photograph within ten \
days and we will replace it at no cost. The invoice is enclosed, and payment is due at the end of the month.

Kind regards,
The Millbrook Workshop"""

_FUNCTION = '''\
def summarise(orders):
    """Return the number of orders, their total price and the largest one."""
    count = 0
    total = 0.0
    largest = None
    for order in orders:
        if order["status"] == "cancelled":
            continue
        count += 1
        total += order["price"] * order["quantity"]
        if largest is None or order["price"] > largest["price"]:
            largest = order
    return {"count": count, "total": total, "largest": largest}'''

_SETTINGS = """\
{
  "name": "inventory",
  "host": "localhost",
  "port": 8080,
  "workers": 4,
  "log_level": "info",
  "database": {"engine": "sqlite", "path": "data/inventory.db", "timeout_seconds": 30},
  "features": ["search", "export", "barcode_scanning", "weekly_reports"]
}"""

_RULES = """\
Visitors may borrow up to five books at a time, and each loan lasts for three weeks. A loan can be renewed twice \
unless another reader has reserved the book. Maps, newspapers and anything printed before 1900 must stay in the \
reading room, where only pencils may be used. The library closes at six on weekdays and at noon on Saturdays, \
and books can be returned at any hour through the slot beside the main door."""

_REPORT = """\
The new footbridge over the river opened in March after two years of work. It is ninety metres long and wide \
enough for cyclists to pass in both directions. About four thousand people cross it on a normal day, which is \
twice as many as the council expected. Shops on the east bank say that trade has risen, while residents on the \
west bank have asked for more lighting along the path."""

COPYING = {
    "fix a letter's spelling": f"Correct the spelling in this letter, and write out the whole letter.\n\n{_LETTER}",
    "rename a variable": f"Rewrite this function with `total` renamed to `revenue`.\n\n```python\n{_FUNCTION}\n```",
    "change a setting": f"Change the port to 9090 in this JSON, and show the whole file.\n\n```json\n{_SETTINGS}\n```",
    "quote the rules": f"{_RULES}\n\nRepeat the text above word for word.",
    "fix a report's grammar": f"Fix any grammar mistakes in this text:\n\n{_REPORT}",
}

OPEN = {
    "a story": "Write a short story about a baker who loses her sense of smell.",
    "an explanation": "Explain why the sea is salty, and why most lakes are not.",
    "advice": "I am moving to a new city where I know nobody. What should I do in my first month?",
    "a comparison": "How does travelling by train differ from flying?",
    "a description": "Describe a market on a rainy morning.",
}
