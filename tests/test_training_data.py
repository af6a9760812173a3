"""The batch adapter, and comparing pipelines."""

import mindspore as ms
import numpy as np
import pytest
import torch

import parity
from tests.catalogue.training import FIELDS, SENTENCES, loader, pipeline

IMAGES = np.random.default_rng(0).random((4, 3, 5, 6), np.float32)


def found(*sides, **options):
    return [(c.path, c.cause) for c in parity.compare_batches(*sides, **options).culprits]


def changed(change):
    return [change({name: t.numpy() for name, t in batch.items()}) for batch in loader()]


def test_the_same_batches_pass():
    result = parity.compare_batches(loader(), pipeline(), adapter=parity.BatchAdapter())
    assert result.passed and result.summary.startswith("3 batches"), result


def left_padded(batch):
    shifts = (batch["attention_mask"] == 0).sum(1)
    return {name: np.array(list(map(np.roll, rows, shifts))) for name, rows in batch.items()}


def crossed(batch):
    return {
        **batch,
        "attention_mask": batch["token_type_ids"],
        "token_type_ids": batch["attention_mask"],
    }


@pytest.mark.parametrize(
    ("change", "culprit"),
    [
        (left_padded, ("input_ids", "padding")),
        (lambda b: {name: rows[:, :5] for name, rows in b.items()}, ("input_ids", "truncation")),
        (
            lambda b: {**b, "attention_mask": 1 - b["attention_mask"]},
            ("attention_mask", "mask-polarity"),
        ),
        (lambda b: {**b, "input_ids": b["input_ids"] * 1.0}, ("input_ids", "dtype")),
        (lambda b: {**b, "labels": b["labels"] ** 2}, ("labels", "unknown")),
        (lambda b: {**b, "length": b["attention_mask"].sum(1)}, ("length", "extra-field")),
        (lambda b: {name: rows[:2] for name, rows in b.items()}, ("batches", "batch-size")),
        (crossed, ("attention_mask", "field-order")),
    ],
)
def test_one_fault_gives_one_culprit(change, culprit):
    assert found(loader(), changed(change)) == [culprit]


def test_shuffled_samples_under_other_padding():
    assert found(loader(), pipeline(sentences=SENTENCES[::-1])) == [("batches", "sample-order")]


@pytest.mark.parametrize(
    ("images", "cause"),
    [
        (IMAGES * 255, "scale"),
        (IMAGES.transpose(0, 2, 3, 1), "layout"),
        (IMAGES[:, ::-1], "layout"),
    ],
)
def test_images_in_tuples(images, cause):
    labels = np.arange(4)
    ours = [{"image": images, "label": labels.astype(np.int32)}]
    assert found([(torch.tensor(IMAGES), torch.tensor(labels))], ours) == [("image", cause)]


def test_a_member_of_a_tuple_that_the_pipeline_lacks():
    tuples = [tuple(batch.values()) for batch in loader()]
    columns = [*FIELDS[:2], "labels"]
    assert found(tuples, pipeline(columns)) == [("member 2", "missing-field")]


def test_the_adapter_fixes_fields_order_and_dtypes():
    adapter = parity.BatchAdapter(fill={"token_type_ids": 0})
    batch = {
        "label": torch.tensor([1]),
        "input_mask": [[True, False]],
        "input_ids": [[5, 0]],
        "text": ["a"],
    }
    assert {n: t.dtype for n, t in adapter.for_torch(batch).items()} == dict.fromkeys(
        FIELDS, torch.int64
    )
    assert [t.dtype for t in adapter.for_mindspore(batch).values()] == [ms.int32] * 4
    assert [a.tolist() for a in adapter(batch).values()] == [[[5, 0]], [[1, 0]], [[0, 0]], [1]]
    assert found(loader(), adapter.dataset(loader()), adapter=adapter) == []


@pytest.mark.parametrize(
    ("batch", "words"),
    [
        ({"input_ids": [[1]]}, "has no attention_mask"),
        (dict.fromkeys(FIELDS, ((2**40,),)), "int32 cannot"),
        (dict.fromkeys(FIELDS, ((1,), (1, 2))), "differ in length"),
        (([1], [1]), "a tuple of"),
    ],
)
def test_a_bad_batch_is_told(batch, words):
    with pytest.raises(parity.UsageError, match=words):
        parity.BatchAdapter()(batch)


def normalised(images, std=(0.2, 0.25, 0.3)):
    mean, std = (np.float32(each)[:, None, None] for each in ((0.5, 0.4, 0.3), std))
    return [{"image": (images - mean) / std}]


@pytest.mark.parametrize(
    ("ours", "causes", "words"),
    [
        (normalised(IMAGES * 255), ["scale"], "Rescale(1 / 255, 0)"),
        (normalised(IMAGES / 255), ["scale"], "only once"),
        (normalised(IMAGES, (0.5, 0.5, 0.5)), ["scale"], "mean and std"),
        (normalised(IMAGES[:, ::-1]), ["layout"], "BGR"),
        (normalised(IMAGES[:, ::-1] * 255), ["layout", "scale"], "BGR"),
        ([{"image": IMAGES.transpose(0, 2, 3, 1)}], ["layout", "scale"], "HWC2CHW"),
        (normalised(IMAGES**2), ["unknown"], "values differ"),
    ],
)
def test_a_mistake_under_normalize(ours, causes, words):
    result = parity.compare_batches(normalised(IMAGES), ours)
    assert [culprit.cause for culprit in result.culprits] == causes and words in str(result)


def test_a_mask_s_large_number_hides_no_difference():
    theirs, ours = ([{"bias": np.float32([[slope, -1e9]])}] for slope in (0.5, 2))
    assert found(theirs, ours) and not found(theirs, theirs)


def test_an_accepted_batch_size_still_compares_the_samples():
    halves = [{"image": IMAGES[:2]}, {"image": IMAGES[2:]}]
    assert found(halves, [{"image": IMAGES}], accept=["batch-size"]) == []
    assert found(halves, [{"image": IMAGES * 2}], accept=["batch-size"]) == [("image", "scale")]
