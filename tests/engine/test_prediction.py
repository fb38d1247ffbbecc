import pytest

from specjax.engine.prediction import Prediction
from tests import toys

TEXT = "def area(width, height): return width * height  # In square metres, as the plans give it."


@pytest.mark.parametrize(
    ("predicted", "most_rounds"),
    [
        (TEXT, 6),
        (TEXT.replace("area", "surface_of"), 16),
        (TEXT.replace("In square metres, ", ""), 32),
        (TEXT.replace("return", "and then much else besides, return"), 13),
        ("```\n" + TEXT, 10),
    ],
    ids=["same", "changed", "inserted", "deleted", "fenced"],
)
def test_a_prediction_finds_its_place_again(predicted, most_rounds):
    done = toys.reciting(TEXT).replace(drafter=None).generate("a", predicted_output=predicted)
    assert done.text == TEXT
    assert done.rounds <= most_rounds


def test_the_drafter_takes_over_where_the_prediction_ends():
    engine = toys.reciting(TEXT)
    done = engine.generate("a", predicted_output=TEXT[:32])
    assert [one.accepted for one in done.by_round[:3]] == [16, 15, 3]


def test_a_seed_gives_plain_decodings_text_whatever_is_predicted():
    engine = toys.reciting(TEXT).replace(drafter=None)
    settings = {"temperature": 0.5, "seed": 1, "max_new_tokens": 60}
    plain, done = (engine.generate("a", predicted_output=one, **settings) for one in (None, TEXT))
    assert plain.text != TEXT[:60]
    assert (done.tokens, done.accepted > 20) == (plain.tokens, True)


def test_of_two_equal_places_the_nearer_is_taken():
    prediction = Prediction([1, 2, 3, 4, *range(10, 60), 1, 2, 3, 5])
    prediction.add([1, 2, 3, 4, *range(10, 60), 99, 1, 2, 3])
    assert prediction.draft() == [5]
    assert prediction.accepted == 57
