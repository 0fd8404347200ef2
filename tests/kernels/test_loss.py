import pytest
import torch

from hf_flashpipe.kernels import loss
from tests.kernels.reference import BACKENDS, DEVICE, needs_triton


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


def plain(logits, targets, softcap):
    """As transformers computes it: the cap in the logits' type, and the softmax in float32 or better."""
    logits = logits.detach().requires_grad_()
    scores = logits if softcap is None else torch.tanh(logits / softcap) * softcap
    losses = torch.nn.functional.cross_entropy(
        scores.to(torch.promote_types(scores.dtype, torch.float32)), targets, reduction="none"
    )
    return losses, *torch.autograd.grad(0.3 * losses.sum(), logits)


@pytest.mark.parametrize(("vocabulary", "softcap", "spread"), [(7, None, 1), (4096, 5.0, 4), (9001, None, 60)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("backend", BACKENDS)
def test_the_fused_loss_and_gradient_match_float64(backend, dtype, vocabulary, softcap, spread, true_bfloat16):
    logits = (spread * torch.randn(4, vocabulary, generator=torch.Generator().manual_seed(0))).to(DEVICE, dtype)
    targets = torch.tensor([0, vocabulary - 1, vocabulary // 2, logits[3].argmax()], device=DEVICE)
    exact, stock = plain(logits.double(), targets, softcap), plain(logits, targets, softcap)
    losses_only, _ = loss.cross_entropy_(logits.clone(), targets, 0.3, softcap, gradient=False, backend=backend)
    ours = loss.cross_entropy_(logits, targets, 0.3, softcap, gradient=True, backend=backend)

    assert torch.equal(losses_only, ours[0]) and ours[1].dtype == dtype
    assert ours[1].data_ptr() == logits.data_ptr()
    assert (backend, dtype) != ("triton", torch.bfloat16) or true_bfloat16()
    for result, plain_result, expected in zip(ours, stock, exact, strict=True):
        allowed = max(1e-5 * expected.norm(), 2 * (plain_result - expected).norm())
        assert (result - expected).norm() <= allowed


@needs_triton
def test_the_interpreter_as_users_have_it_gives_right_bfloat16_results():
    logits = torch.randn(4, 300, generator=torch.Generator().manual_seed(0)).to(DEVICE, torch.bfloat16)
    targets = torch.arange(4, device=DEVICE)
    expected = plain(logits, targets, None)
    torch.testing.assert_close(
        loss.cross_entropy_(logits, targets, 0.3, None, gradient=True, backend="triton"), expected
    )
