"""Tables 2 and 4 of Leviathan et al.: summarising CNN/DailyMail.

python -m experiments.run --config configs/leviathan_cnndm.py:cpu --workdir DIR
"""

from ml_collections import ConfigDict

from configs.leviathan import tables_2_and_4


def get_config(preset: str = "") -> ConfigDict:
    return tables_2_and_4(
        "leviathan_cnndm", preset, "cnn_dailymail", max_source_tokens=500, timed=10, scored=50
    )
