"""A red and a green square, and a toy of every task whose result rests on one of them."""

import torch
from torch import nn

from captum_faithful import Answer, Detections, Region, Similarity, ZeroShotClassifier

RED, GREEN = (..., slice(4, 12), slice(16, 24)), (..., slice(20, 28), slice(4, 12))
BOXES = torch.tensor([[16.0, 4, 24, 12], [4, 20, 12, 28]])
WORDS = ["<pad>", "<end>", "<unk>", "User", "Assistant", ":", "what", "red", "and", "green"]
TEMPLATE = (
    "{% for m in messages %}{{ m.role | capitalize }} :{% for c in m.content %} "
    "{{ c.text if c.type == 'text' else '<image>' }}{% endfor %} <end> {% endfor %}"
    "{% if add_generation_prompt %}Assistant :{% endif %}"
)


def scene(red=1.0, green=0.9):
    image = torch.zeros(1, 3, 32, 32)
    image[:, 0][RED], image[:, 1][GREEN] = red, green
    return image


def assert_found(attribution, own, other):
    heat = attribution[0].sum(0)
    assert heat[own].max() == heat.max()
    assert heat[own].mean() > 2.5 * max(heat[other].mean(), heat.mean())


class Colours(nn.Module):
    """Each colour's mean in every cell of an 8x8 grid."""

    def __init__(self):
        super().__init__()
        self.stages = nn.Sequential(*(nn.Conv2d(3, 3, 2, 2, groups=3, bias=False) for _ in "ab"))
        for stage in self.stages:
            nn.init.constant_(stage.weight, 0.25)
        self.eval()

    def forward(self, x):
        return self.stages(x)

    def squares(self, x):
        """How much of the red square is there, and of the green one."""
        cells = self.stages(x)
        return torch.stack([cells[:, 0, 1:3, 4:6], cells[:, 1, 5:7, 1:3]], 1).mean((2, 3))


class Regressor(Colours):
    def forward(self, x):
        return 40 + 10 * self.squares(x)


class Encoder(Colours):
    def forward(self, x):
        return nn.functional.pad(self.squares(x), (0, 1), value=3.0)


class Detector(Colours):
    def forward(self, x):
        labels = torch.tensor([7, 3])
        return [{"boxes": BOXES, "labels": labels, "scores": 0.9 * s} for s in self.squares(x)]


class Segmenter(Colours):
    """The left half's class 1 rests on the red square, which is on the right, and vice versa."""

    def forward(self, x):
        logits = (6 * self.squares(x) - 3).repeat_interleave(4, 1)[:, None].expand(-1, 8, -1)
        return {"out": torch.stack([0 * logits, logits], 1)}


class Clip(Encoder):
    def __init__(self):
        super().__init__()
        self.logit_scale, self.logit_bias = torch.tensor(3.0), torch.tensor(-3.0)

    def encode_image(self, x):
        return self(x)

    def encode_text(self, tokens):
        return torch.eye(3)[tokens]


def processor():
    """That of Idefics3 and SmolVLM, with a vocabulary of ten words."""
    import tokenizers
    import transformers

    words = tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<unk>")
    splitter = tokenizers.Tokenizer(words)
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "eos_token": "<end>", "unk_token": "<unk>"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=splitter, **special)
    size = {"longest_edge": 32}
    pictures = transformers.Idefics3ImageProcessor(
        size=size, max_image_size=size, do_image_splitting=False
    )
    return transformers.Idefics3Processor(pictures, tokenizer, 4, chat_template=TEMPLATE)


class Speaker(Colours):
    """Says "red and green": each colour because of its square, and "and" in any case."""

    device, dtype = torch.device("cpu"), torch.float32

    def forward(self, input_ids, pixel_values, **_):
        red, green = (6 * self.squares(pixel_values[:, 0] / 2 + 0.5) - 1).T
        logits = torch.zeros(*input_ids.shape, 16)
        for before, word, logit in [(":", "red", red), ("red", "and", 9), ("and", "green", green)]:
            follows = input_ids == WORDS.index(before)
            logits[..., WORDS.index(word)] = follows * torch.as_tensor(logit).reshape(-1, 1)
        return type("Output", (), {"logits": logits})

    def generate(self, input_ids, **_):
        said = [WORDS.index(word) for word in ("red", "and", "green", "<end>")]
        return torch.cat([input_ids, torch.tensor([said])], 1)


def half(side):
    return (torch.arange(32) // 16 == side).expand(32, 32)


def zero_shot(clip):
    return ZeroShotClassifier(clip, ["red", "green"], lambda _: torch.arange(2))


def valued(model):
    model = model if isinstance(model, nn.Module) else (lambda x, inner=model: inner(x))
    model.output_kind = "value"
    return model


# A toy, and how to make of it the module and the column that rest on square 0 (red) or 1.
TASKS = {
    "value": (Regressor, lambda model, k: (valued(model), k)),
    "similarity": (
        Encoder,
        lambda model, k: (Similarity(model, torch.cat([scene(9, 0), scene(0, 9)])), k),
    ),
    "detections": (Detector, lambda model, k: (Detections(model, scene()), k)),
    "region": (Segmenter, lambda model, k: (Region(model, half(k)), 1)),
    "zero-shot": (Clip, lambda model, k: (zero_shot(model), k)),
    "answer": (Speaker, lambda model, k: (Answer(model, processor(), scene(), "what"), 1 + 2 * k)),
}
