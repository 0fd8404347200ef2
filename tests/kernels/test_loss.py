import pytest
import torch

from hf_flashpipe.kernels import loss


@pytest.mark.parametrize("tokens", [0, 1, 23])
def test_chunks_give_the_loss_and_gradients_of_the_whole(tokens, monkeypatch):
    monkeypatch.setattr(loss, "LOGITS_PER_CHUNK", 5 * 50)
    torch.manual_seed(0)
    head, targets = torch.nn.Linear(8, 50), torch.randint(50, (tokens,))
    hidden = torch.randn(tokens, 8, requires_grad=True)
    expected = 0.1 * torch.nn.functional.cross_entropy(head(hidden), targets, reduction="sum")
    expected_grads = torch.autograd.grad(expected, [hidden, head.weight])

    chunk_lengths = []
    head.register_forward_hook(lambda _, inputs, logits: chunk_lengths.append(len(logits)))
    total, hidden_grad = loss.chunked_cross_entropy(head, hidden, targets, vocabulary=50, weight=0.1)
    torch.testing.assert_close([total, hidden_grad, head.weight.grad], [expected, *expected_grads])
    assert max(chunk_lengths) <= 5 and sum(chunk_lengths) == tokens
