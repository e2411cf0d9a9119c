"""Each task's columns, against values worked out by hand or by the model's own library."""

from types import SimpleNamespace

import pytest
import torch
import torchvision
from architectures import tiny_clip
from matplotlib import pyplot
from scenes import (
    BOXES,
    WORDS,
    Clip,
    Detector,
    Encoder,
    Segmenter,
    Speaker,
    half,
    processor,
    scene,
)
from torch.testing import assert_close
from toys import caught, count, images, may_warn
from warned import WEAK_EVIDENCE

from captum_faithful import Answer, Detections, Region, Similarity, ZeroShotClassifier
from captum_mhe import MHE

SMALL = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
SMALL |= {"num_attention_heads": 2}
VISION = {**SMALL, "image_size": 32, "patch_size": 8}


def test_a_detections_score_is_the_best_overlap_times_the_confidence_in_its_label():
    def detector(x):
        boxes = [[0, 0, 8, 4], [0, 0, 8, 8], [0, 0, 8, 8], [20, 20, 30, 30]]
        seen = {"boxes": boxes, "labels": [1, 1, 2, 1], "scores": [0.8, 0.3, 0.9, 1.0]}
        return [seen if one.any() else dict.fromkeys(seen, ()) for one in x]

    found = Detections(detector, scene(), boxes=[[0, 0, 8, 8]] * 3, labels=[1, 2, 5])
    assert_close(found(torch.cat([scene(), 0 * scene()])), torch.tensor([[0.4, 0.9, 0], [0, 0, 0]]))
    found = Detections(detector, scene(), threshold=0.85)
    assert found.labels.tolist() == [1, 2]
    assert_close(found.scores, torch.tensor([1.0, 0.9]))


@pytest.mark.parametrize("family", ["Detr", "ConditionalDetr"])
def test_hugging_face_detections_are_those_of_its_own_processor(family):
    transformers = pytest.importorskip("transformers")
    n_columns = 4 if family == "Detr" else 3

    class Queries(torch.nn.Module):
        config = SimpleNamespace(id2label={0: "a", 1: "b", 2: "c"})
        logits = -3 + 7 * torch.eye(n_columns)[[2, 0]][None] * torch.tensor([[1.0], [0.8]])
        pred_boxes = torch.tensor([[[0.3, 0.4, 0.2, 0.5], [0.7, 0.5, 0.4, 0.2]]])

        def forward(self, x):
            return self

    found = Detections(Queries().eval(), images(1, (3, 20, 50)))
    reader = getattr(transformers, f"{family}ImageProcessor")()
    (theirs,) = reader.post_process_object_detection(Queries, 0.5, [(20, 50)])
    for name in ("boxes", "labels", "scores"):
        assert_close(getattr(found, name), theirs[name])


def test_torchvisions_detections_are_its_own():
    detector = torchvision.models.detection.fasterrcnn_mobilenet_v3_large_320_fpn(
        weights_backbone=None, num_classes=3, min_size=64, rpn_post_nms_top_n_test=4
    ).eval()
    x = images(1, (3, 48, 64)).sigmoid()
    with torch.no_grad():
        (theirs,), found = detector(x), Detections(detector, x, threshold=0.1)
    assert_close(found.boxes, theirs["boxes"])
    assert_close(found.scores, theirs["scores"])


@may_warn(*WEAK_EVIDENCE)
def test_an_object_of_12_pixels_in_224_is_resolved():
    def detector(x):
        scores = x[:, :, 150:162, 41:53].mean((1, 2, 3))
        return [{"boxes": [[41, 150, 53, 162]], "labels": [1], "scores": s} for s in scores]

    x = torch.ones(1, 1, 224, 224)
    heat = MHE(Detections(detector, x)).attribute(x, target=0, seed=0)[0, 0]
    assert heat[150:162, 41:53].max() == heat.max()
    assert (heat > 0.5).float().mean() < 0.03


@pytest.mark.parametrize("wrap", [lambda z: z, lambda z: {"out": z}, lambda z: {"logits": z}])
@pytest.mark.parametrize("size", [(4, 6), (2, 4, 6)])
def test_a_region_is_the_mean_of_its_logits(wrap, size):
    logits, cells = images(2, (3, *size)), torch.rand(size) > 0.5
    mask = cells.repeat_interleave(2, -1).repeat_interleave(3, -2)
    x = images(2, (3, *mask.shape))
    assert_close(Region(lambda _: wrap(logits), mask)(x), logits[..., cells].mean(-1))


def test_a_region_smaller_than_a_cell_reads_that_cell():
    logits, mask = images(1, (3, 2, 2)), torch.zeros(32, 32, dtype=torch.bool)
    mask[30, 3] = True
    assert_close(Region(lambda _: logits, mask)(images(1, (3, 32, 32))), logits[..., 1, 0])


@may_warn(*WEAK_EVIDENCE)
def test_a_region_of_one_channel_is_a_sigmoid_and_is_outlined_in_its_place():
    mask = half(0) & half(0).T
    region = Region(lambda x, model=Segmenter(): model(x)["out"][:, 1:], mask)  # noqa: B008
    record = MHE(region).explain(scene(), target=1, n_samples=64)
    assert_close(record.confidence, torch.tensor([3.0]).sigmoid())
    outline = region.plot(record).axes[0].collections[0].get_paths()[0].vertices
    pyplot.close("all")
    assert outline.max(0).tolist() == pytest.approx([15.5, 15.5], abs=0.6)


def test_similarity_is_the_cosine_with_images_or_with_their_embeddings():
    encoder, x = Encoder(), torch.cat([scene(), scene(0.2, 3)])
    references = torch.cat([scene(2, 0), scene(0, 1), scene(-1, 5)])
    expected = torch.cosine_similarity(encoder(x)[:, None], encoder(references), dim=2)
    assert_close(Similarity(encoder, references)(x), expected)
    assert_close(Similarity(encoder, 5 * encoder(references))(x), expected)


@pytest.mark.parametrize("family", ["CLIP", "Siglip"])
def test_zero_shot_logits_are_hugging_faces_own(family):
    transformers = pytest.importorskip("transformers")
    text = {**SMALL, "vocab_size": 16, "max_position_embeddings": 6, "eos_token_id": 1}
    text |= {"bos_token_id": 2, "pad_token_id": 0}
    config = getattr(transformers, f"{family}Config")(text_config=text, vision_config=VISION)
    clip, tokenizer = getattr(transformers, f"{family}Model")(config).eval(), processor().tokenizer
    prompts, x = ["red <end>", "red and green <end>"], images(2, (3, 32, 32))
    tokens = tokenizer(prompts, padding="max_length", max_length=6, return_tensors="pt")
    classifier = ZeroShotClassifier(clip, prompts, tokenizer)
    assert_close(classifier(x), clip(**tokens, pixel_values=x).logits_per_image)
    assert classifier.output_kind == ("logits" if family == "CLIP" else "sigmoid")


def test_an_answers_columns_are_the_probabilities_with_which_it_was_generated():
    transformers, reader = pytest.importorskip("transformers"), processor()
    text = {**SMALL, "vocab_size": len(reader.tokenizer), "num_key_value_heads": 2}
    config = transformers.Idefics3Config(
        vision_config=VISION,
        text_config={**text, "model_type": "llama", "pad_token_id": 0},
        image_token_id=reader.image_token_id,
        pad_token_id=0,
    )
    vlm = transformers.Idefics3ForConditionalGeneration(config).eval()
    with torch.no_grad():
        vlm.lm_head.weight[:3] = vlm.lm_head.weight[10:] = 0  # so that it says only words
    answer = Answer(vlm, reader, scene(), "what", max_new_tokens=3)
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    steps = vlm.generate(**answer._prompt_inputs(scene()), **options).logits
    expected = torch.cat(steps).softmax(1).amax(1)
    columns = answer(torch.cat([scene(), 0 * scene()]))  # a black tile must not pass for padding
    assert_close(columns[0], torch.cat([expected.prod()[None] ** (1 / 3), expected]))
    assert_close(Answer(vlm, reader, scene(), "what", answer.text)(scene()), columns[:1])


def test_a_word_that_needs_no_image_is_said_to_have_no_signal():
    answer = Answer(Speaker(), processor(), scene(), "what")
    assert (answer.text, answer.tokens) == ("red and green", ("red", "and", "green"))
    with caught() as texts:
        heat = MHE(answer).attribute(scene(), target=2, n_samples=32)
    assert count(texts, "without any image") == 1
    assert not heat.any()


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Detections(Detector(), scene(), 0.95), "its best is 0.90"),
        (lambda: Detections(Detector(), scene().repeat(2, 1, 1, 1)), "one image"),
        (lambda: Detections(Detector(), scene(), boxes=BOXES), "go together"),
        (lambda: Detections(Detector(), scene(), boxes=BOXES.flip(1), labels=[1, 2]), "x0 < x1"),
        (lambda: Detections(Detector(), scene())(images()), "Make a Detections for each"),
        (lambda: Detections(Encoder(), scene()), "'boxes', 'labels' and 'scores'"),
        (lambda: Region(Segmenter(), half(2)), "empty"),
        (lambda: Region(Segmenter(), 2 * half(0)), "labels == c"),
        (lambda: Region(Encoder(), half(0))(scene()), r"\(B, classes, H, W\)"),
        (lambda: Similarity(Encoder(), torch.ones(1, 5))(scene()), "same encoder"),
        (lambda: Similarity(Encoder(), torch.zeros(1, 3)), "no direction"),
        (lambda: Answer(Speaker(), processor(), scene() - 1, "what"), "from 0 to 1"),
        (lambda: Answer(Speaker(), processor(), scene(), "what", " "), "empty"),
    ],
)
def test_bad_input_is_named(make, words):
    with pytest.raises((TypeError, ValueError), match=words):
        make()


def test_a_mask_in_another_frame_is_refused():
    with pytest.raises(ValueError, match=r"mask has the shape \(8, 4\)"):
        Region(lambda x: x, torch.ones(8, 4))(images(1, (3, 4, 8)))


@may_warn(*WEAK_EVIDENCE)
def test_a_segmenters_probabilities_are_never_read_as_logits():
    region = Region(lambda x: (3 - 6 * x[:, :1]).sigmoid(), scene()[0, 0] > 0.5)
    with pytest.raises(ValueError, match="output='probabilities'"):
        MHE(region).explain(scene())
    record = MHE(region, "probabilities").explain(scene(), n_samples=32, seed=0)
    assert record.target == 0
    assert_close(record.confidence, torch.tensor([3.0]).sigmoid())


def test_each_prompt_of_owl_vit_has_the_score_that_its_processor_gives():
    import transformers

    tower = {"hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = transformers.OwlViTConfig(
        text_config=tower, vision_config=tower | {"image_size": 32, "patch_size": 16}
    )
    config.projection_dim = 8
    owl = transformers.OwlViTForObjectDetection(config).eval()
    owl.box_head.dense2.weight.data.zero_()  # or random boxes would have no area
    prompts = torch.arange(1, 13).view(3, 4)

    def detector(x):
        return owl(pixel_values=x, input_ids=prompts.repeat(len(x), 1))

    theirs = transformers.OwlViTImageProcessor().post_process_object_detection(
        detector(scene()), threshold=0, target_sizes=[(32, 32)]
    )[0]
    found = Detections(detector, scene(), threshold=0)
    order = theirs["scores"].argsort(descending=True, stable=True)
    assert_close(found.scores, theirs["scores"][order].detach())
    assert_close(found.boxes, theirs["boxes"][order].detach())
    assert found.labels.equal(theirs["labels"][order])
    assert found._column_name(0).startswith("prompt")


def test_clips_tokenizer_is_never_given_to_another_vocabulary():
    clip = tiny_clip()
    clip.vocab_size = 32_000
    with pytest.raises(ValueError, match="its own tokenizer"):
        ZeroShotClassifier(clip, ["a", "b"])


def test_many_prompts_are_encoded_in_chunks_and_keep_their_order():
    sizes = []

    def tokenizer(prompts):
        sizes.append(len(prompts))
        return torch.tensor([int(prompt) % 3 for prompt in prompts])

    classifier = ZeroShotClassifier(Clip(), [str(n) for n in range(600)], tokenizer)
    assert max(sizes) <= 256
    assert classifier.text_features.argmax(1).tolist() == [n % 3 for n in range(600)]


def test_autocast_does_not_round_the_cosines():
    references, near = torch.ones(1, 8), 1 + 0.05 * images(100, (8,))
    similar = Similarity(lambda x: x, references)
    with torch.autocast("cpu", torch.bfloat16):
        found = similar(near)
    assert_close(found, similar(near))


def test_an_answer_ends_at_a_stop_token_and_needs_no_logits_to_keep():
    class Older(Speaker):
        generation_config = SimpleNamespace(eos_token_id=[WORDS.index("green")])

        def forward(self, input_ids, pixel_values, attention_mask, pixel_attention_mask, use_cache):
            return super().forward(input_ids, pixel_values)

    answer = Answer(Older(), processor(), scene(), "what")
    assert answer.text == "red and"
    whole = Answer(Speaker(), processor(), scene(), "what")
    assert_close(answer(scene())[:, 1:], whole(scene())[:, 1:3])
