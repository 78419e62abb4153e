"""Finds the passages closest in meaning to a question, on the GPU if there is one.

python examples/semantic_search.py ["your own question"]
"""

import argparse
import time

import numpy as np

import warpnet as wn

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
QUESTIONS = ["Why is my bread so dense?", "My laptop dies after an hour", "How do animals survive the cold?"]
PASSAGES = [
    "A loaf turns out heavy when the yeast is old or the dough has had too little time to rise.",
    "Salt the water generously and drain the pasta while it is still a little firm.",
    "Coffee tastes sour when it is ground too coarsely or brewed too briefly.",
    "A notebook's battery holds less charge as it ages; dimming the screen makes it last longer.",
    "Restart the router if web pages stop loading on every device in the house.",
    "A graphics card multiplies matrices quickly because thousands of threads work at once.",
    "Bears hibernate through the winter, living off the fat they put on in autumn.",
    "Bees tell each other where flowers are by dancing on the comb.",
    "The Moon's gravity pulls on the oceans and raises the tides twice a day.",
    "Tomato plants need six hours of sun and deep, regular watering.",
    "An index fund spreads your savings over many companies for a low fee.",
    "To mend a puncture, take out the inner tube, find the hole and glue a patch over it.",
    "Keeping a regular bedtime and a dark room helps against insomnia.",
    "Night trains link Vienna with Paris, Rome and Hamburg.",
]


def main() -> None:
    parser = argparse.ArgumentParser(description="Search a few passages by meaning.")
    parser.add_argument("query", nargs="*", help="a question (default: three examples)")
    words = parser.parse_args().query

    model = wn.load(MODEL)
    index = model.embed(PASSAGES, normalize=True)
    print(f"Indexed {len(index)} passages with {MODEL} on {model.device}")

    for question in [" ".join(words)] if words else QUESTIONS:
        start = time.perf_counter()
        similarity = index @ model.embed(question, normalize=True)
        print(f"\n{question}  ({1000 * (time.perf_counter() - start):.1f} ms)")
        for place in np.argsort(-similarity)[:3]:
            print(f"  {similarity[place]:5.2f}  {PASSAGES[place]}")


if __name__ == "__main__":
    try:
        main()
    except wn.WarpNetError as error:
        raise SystemExit(f"error: {error}") from None
