import pytest
import torch

from hf_flashpipe.kernels import loss
from tests.kernels.reference import BACKENDS, DEVICE, needs_triton

each_token = torch.nn.CrossEntropyLoss(reduction="none")
WEIGHTS = torch.tensor([0.3, -1, 0, 2], device=DEVICE)


@pytest.mark.parametrize("token_loss", [None, each_token])
@pytest.mark.parametrize("tokens", [0, 1, 23])
def test_chunks_give_the_loss_and_gradients_of_the_whole(tokens, token_loss, monkeypatch):
    monkeypatch.setattr(loss, "LOGITS_PER_CHUNK", 5 * 50)
    torch.manual_seed(0)
    head, targets = torch.nn.Linear(8, 50), torch.randint(50, (tokens,))
    hidden = torch.randn(tokens, 8, requires_grad=True)
    weights, expected = torch.randn(tokens), each_token(head(hidden), targets)
    expected_grads = torch.autograd.grad(expected, [hidden, head.weight], weights)

    chunk_lengths = []
    head.register_forward_hook(lambda _, inputs, logits: chunk_lengths.append(len(logits)))
    losses, hidden_grad, _ = loss.chunked_loss(head, hidden, targets, weights, vocabulary=50, token_loss=token_loss)
    torch.testing.assert_close([losses, hidden_grad, head.weight.grad], [expected, *expected_grads])
    assert max(chunk_lengths) <= 5 and sum(chunk_lengths) == tokens


def plain(logits, targets, softcap):
    """As transformers computes it: the cap in the logits' type, and the softmax in float32 or better."""
    logits = logits.detach().requires_grad_()
    scores = logits if softcap is None else torch.tanh(logits / softcap) * softcap
    losses = torch.nn.functional.cross_entropy(
        scores.to(torch.promote_types(scores.dtype, torch.float32)), targets, reduction="none"
    )
    return losses, *torch.autograd.grad(losses, logits, WEIGHTS)


@pytest.mark.parametrize(("vocabulary", "softcap", "spread"), [(7, None, 1), (4096, 5.0, 4), (9001, None, 60)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("backend", BACKENDS)
def test_the_fused_loss_and_gradient_match_float64(backend, dtype, vocabulary, softcap, spread, true_bfloat16):
    logits = (spread * torch.randn(4, vocabulary, generator=torch.Generator().manual_seed(0))).to(DEVICE, dtype)
    targets = torch.tensor([0, vocabulary - 1, vocabulary // 2, logits[3].argmax()], device=DEVICE)
    exact, stock = plain(logits.double(), targets, softcap), plain(logits, targets, softcap)
    losses_only, _ = loss.cross_entropy_(logits.clone(), targets, WEIGHTS, softcap, gradient=False, backend=backend)
    ours = loss.cross_entropy_(logits, targets, WEIGHTS, softcap, gradient=True, backend=backend)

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
        loss.cross_entropy_(logits, targets, WEIGHTS, None, gradient=True, backend="triton"), expected
    )


@pytest.mark.parametrize("softcap", [None, 5.0])
@pytest.mark.parametrize("backend", BACKENDS)
def test_it_measures_entropy_accuracy_and_the_mean_logit(backend, softcap):
    logits = 3 * torch.randn(4, 5000, generator=torch.Generator().manual_seed(0)).to(DEVICE) + 1
    logits[:, [7, 4500]] = 14  # of two equal ones, the first is the likeliest
    targets, scores = torch.tensor([7, 4500, 0, 7], device=DEVICE), loss.capped(logits.double(), softcap)
    entropy = torch.distributions.Categorical(logits=scores).entropy()
    expected = torch.stack([entropy, scores.argmax(1) == targets, scores.mean(1)], 1).float()
    measures = torch.empty_like(expected)
    loss.cross_entropy_(logits, targets, WEIGHTS, softcap, gradient=True, measures=measures, backend=backend)
    torch.testing.assert_close(measures, expected)
