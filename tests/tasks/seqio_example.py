"""Registers two SeqIO Tasks and a Mixture, as a user's module would."""

import io
import tempfile
from pathlib import Path

import sentencepiece
import seqio
import tensorflow as tf

ROWS = {
    "greet": [("say hello", "HELLO"), ("say hello again", "HELLO AGAIN")],
    "part": [("say bye", "BYE")],
}

_model = io.BytesIO()
sentencepiece.SentencePieceTrainer.train(
    sentence_iterator=(text for rows in ROWS.values() for row in rows for text in row),
    model_writer=_model,
    model_type="char",
    pad_id=0,
    eos_id=1,
    unk_id=2,
    bos_id=-1,
    minloglevel=2,
)
_folder = tempfile.TemporaryDirectory()
Path(_folder.name, "pieces.model").write_bytes(_model.getvalue())
VOCABULARY = seqio.SentencePieceVocabulary(f"{_folder.name}/pieces.model")


def accuracy(targets, predictions):
    right = sum(a == b for a, b in zip(targets, predictions, strict=True))
    return {"accuracy": 100 * right / len(targets), "note": seqio.metrics.Text("not a number")}


def register(name, rows):
    def read(split, shuffle_files, seed=None):
        inputs, targets = map(list, zip(*rows, strict=True))
        return tf.data.Dataset.from_tensor_slices({"inputs": inputs, "targets": targets})

    seqio.TaskRegistry.add(
        name,
        source=seqio.FunctionDataSource(read, ["test"]),
        output_features={key: seqio.Feature(VOCABULARY) for key in ("inputs", "targets")},
        preprocessors=[seqio.preprocessors.tokenize, seqio.preprocessors.append_eos_after_trim],
        postprocess_fn=lambda text, **_: text.lower(),
        metric_fns=[accuracy],
    )


for _name, _rows in ROWS.items():
    register(_name, _rows)
seqio.MixtureRegistry.add("both", list(ROWS), default_rate=1)
