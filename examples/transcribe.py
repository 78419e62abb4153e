"""Transcribes recordings, and shows where a word is said in them.

pip install ".[audio]"
python examples/transcribe.py talk.mp3 interview.m4a --find garden
"""

import argparse
import time

import warpnet as wn

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("files", nargs="+", help="audio or video files")
parser.add_argument("-m", "--model", default="openai/whisper-tiny", help="larger ones make fewer mistakes")
parser.add_argument("--find", default="", help="show only the phrases that have these words")
options = parser.parse_args()

model = wn.load(options.model)
began = time.perf_counter()
results = model.transcribe(options.files, timestamps=True)
seconds = time.perf_counter() - began

for file, result in zip(options.files, results, strict=True):
    print(f"{file} ({result.language or 'silent'})")
    for start, _, text in result.segments:
        if options.find.casefold() in text.casefold():
            print(f"  {start // 60:2.0f}:{int(start % 60):02}  {text}")
print(f"{sum(result.duration for result in results):.0f} s of audio in {seconds:.1f} s on {model.device}")
