from hf_flashpipe.models.objective import CrossEntropy
from hf_flashpipe.pipeline.pipeline import Pipeline
from tests.pipelines import accelerator_for, stage_and_whole
from tests.tiny import assert_same_gradients, ragged_batch


class InPairs(CrossEntropy):
    """The mean over pairs of neighbouring documents."""

    def groups(self, documents):
        return [[index, index + 1] for index in range(0, len(documents.lengths), 2)]

    def denominator(self, documents):
        return len(documents.lengths) / 2


def step_in_pairs():
    stage, whole = stage_and_whole(accelerator_for(num_microbatches=4))
    pipeline, batch = Pipeline.of(stage), ragged_batch((20, 19, 4, 3), unlabelled=())
    pipeline.cut.objective = InPairs(stage.config)
    stage(**batch).loss.backward()
    whole(**batch, num_items_in_batch=2).loss.backward()
    assert_same_gradients(stage, whole)
    return [microbatch.input_ids.numel() for microbatch in pipeline.cut.split(batch, pipeline.splitter).microbatches]


def test_the_objective_says_which_documents_stay_together_and_what_divides_the_loss(ranks):
    assert ranks(2).run(step_in_pairs) == [[39, 7]] * 2
