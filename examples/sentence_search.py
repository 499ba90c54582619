"""Finds sentences by meaning, among those of the Python language reference.

Needs the `examples` extra, and downloads a small model. The text comes with Python, as `help()`.
"""

import argparse
import re
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from transformers import AutoModel, AutoTokenizer

import torch_tiled

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
QUESTIONS = ["How do I leave a loop early?", "When is an object freed?"]


def reference_sentences():
    paragraphs = (part for text in topics.values() for part in text.split("\n\n"))
    found = (each for text in paragraphs for each in re.split(r"(?<=\.)\s+", text))
    sentences = {" ".join(each.split()) for each in found}
    return sorted(each for each in sentences if re.fullmatch(r"[A-Z].{30,160}\.", each))


@torch.no_grad()
def embed(sentences, device="cpu"):
    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModel.from_pretrained(MODEL)
    model.to(device)
    parts = []
    for start in range(0, len(sentences), 64):
        batch = tokenizer(sentences[start : start + 64], padding=True, return_tensors="pt")
        states = model(**batch.to(device)).last_hidden_state
        parts.append(F.normalize((states * batch.attention_mask.unsqueeze(-1)).sum(1)))
    return torch.cat(parts)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", nargs="*", default=QUESTIONS)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()

    sentences = reference_sentences()
    embeddings = embed(sentences + arguments.questions, arguments.device)
    points, queries = embeddings.split([len(sentences), len(arguments.questions)])

    distances, indices = torch_tiled.knn(queries, points, 3, metric="cosine")
    for question, near, found in zip(arguments.questions, distances, indices, strict=True):
        print(question)
        for distance, index in zip(near.tolist(), found.tolist(), strict=True):
            print(f"  {distance:.2f}  {sentences[index]}")

    alike = torch_tiled.radius(points, points, 0.05, metric="cosine", exclude_self=True)
    count = int((alike.offsets.diff() > 0).sum())
    print(f"{count} of the {len(sentences)} sentences have a near-duplicate.")


if __name__ == "__main__":
    main()
