import pytest
import torch

from hf_flashpipe import FlashPipeError
from hf_flashpipe.models.batches import split_documents
from hf_flashpipe.planner.slices import Chain

IDS = torch.arange(10, 22).view(2, 6)


def test_padding_is_dropped_and_labels_are_shifted_within_rows():
    mask = torch.tensor([[0, 0, 1, 1, 1, 0], [1, 0, 1, 1, 0, 0]])
    documents = split_documents({"input_ids": IDS, "attention_mask": mask, "labels": IDS.where(mask > 0, -100)}, 30)
    [microbatch] = documents.pack([Chain.in_one_piece([1, 0], documents.lengths)], 0.5, torch.device("cpu"))
    assert documents.lengths == [3, 4] and documents.labelled_tokens == 3
    assert microbatch.input_ids.tolist() == [[16, 17, 18, 19, 12, 13, 14]]
    assert microbatch.position_ids.tolist() == [[0, 1, 2, 3, 2, 3, 4]]
    assert microbatch.mask_spec.real_keys.tolist() == [[1, 0, 1, 1, 1, 1, 1]]
    assert microbatch.mask_spec.documents.tolist() == [[0, 0, 0, 0, 1, 1, 1]]
    assert (microbatch.labelled.tolist(), microbatch.targets.tolist()) == ([2, 4, 5], [19, 13, 14])


@pytest.mark.parametrize(
    "signal",
    [
        {"position_ids": torch.tensor([[0, 1, 0, 1, 2, 3], [0, 0, 1, 2, 3, 4]])},
        {"cu_seq_lens_q": torch.tensor([0, 2, 6, 7, 12, 12]), "max_length_q": 5},
    ],
)
def test_packed_rows_fall_apart_into_documents(signal):
    assert split_documents({"input_ids": IDS, "labels": IDS, **signal}, 30).lengths == [2, 4, 1, 5]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"labels": None}, "needs input_ids and labels"),
        ({"labels": IDS[:, :3]}, r"labels has the shape \(2, 3\)"),
        ({"attention_mask": torch.ones(2, 1, 6, 6)}, "attention_mask has the shape"),
        ({"attention_mask": torch.zeros(2, 6)}, "no tokens"),
        ({"attention_mask": IDS < 20}, "labels on padding"),
        ({"input_ids": IDS + 9}, "input_ids holds 30"),
        ({"labels": IDS - 12}, "labels holds -1"),
        ({"output_hidden_states": True}, "can't honour the argument output_hidden_states"),
        ({"inputs_embeds": torch.zeros(2, 6, 4)}, "inputs_embeds"),
    ],
)
def test_a_bad_batch_is_named(change, message):
    with pytest.raises(FlashPipeError, match=message):
        split_documents({"input_ids": IDS, "labels": IDS, **change}, 30)
