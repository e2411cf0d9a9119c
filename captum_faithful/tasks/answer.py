"""What a vision-language model's answer rests on."""

import inspect
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.transforms.functional import to_pil_image

from captum_common.checks import check_integer
from captum_common.plotting import Panel
from captum_common.question import NothingToExplainError
from captum_common.score.classes import log_confidences

from .task import Task, one_image


class Answer(Task):
    """Images in, the probabilities of a fixed answer out, from one teacher-forced pass.

    Column t is that of the answer's t-th token, counted from 1, and column 0 their geometric mean.

    Args:
        vlm: A Hugging Face model that takes images and text, and generates text.
        processor: Its processor, with a chat template. It runs after the masking.
        image: (1, 3, H, W), with pixels from 0 to 1, like the explainer's inputs and baselines.
        question: The prompt.
        answer: The text to explain. None is the model's own, generated greedily.
        max_new_tokens: The longest answer to generate.

    Attributes:
        text: The answer.
        tokens: Its tokens as text; column t belongs to `tokens[t - 1]`.

    Examples:
        >>> answer = Answer(vlm, processor, image, "What animal is this?")
        >>> attribution = MHE(answer).attribute(image, target=0, n_samples=128)
    """

    output_kind = "probabilities"
    token_ids: Tensor

    def __init__(
        self,
        vlm: nn.Module,
        processor: Any,
        image: Tensor,
        question: str,
        answer: str | None = None,
        *,
        max_new_tokens: int = 24,
    ) -> None:
        super().__init__(vlm)
        image = one_image(image, self)
        if image.min() < 0 or image.max() > 1:
            raise ValueError(
                "Answer takes pixels from 0 to 1, and runs the processor itself. Pass the photo "
                "without any normalisation."
            )
        self.processor, self.question = processor, question
        self.preprocess_cfg = {"mean": 0.0, "std": 1.0}  # for those who make images for it
        if answer is None:
            ids = self._once(self._generate, image, check_integer("max_new_tokens", max_new_tokens))
        else:
            ids = self._encode(answer)
        tokenizer = processor.tokenizer
        ids = [token for token in ids if token not in tokenizer.all_special_ids]
        self.text: str = tokenizer.decode(ids).strip()
        if not self.text:
            raise NothingToExplainError(
                "The answer is empty. Ask another question, or pass answer=."
            )
        self.tokens: tuple[str, ...] = tuple(tokenizer.decode([token]) for token in ids)
        with torch.inference_mode(False):
            self.register_buffer("token_ids", torch.tensor(ids))

    def forward(self, images: Tensor) -> Tensor:
        inputs = self._inputs(images)
        prompt = inputs["input_ids"]
        ids = self.token_ids.to(prompt.device).expand(len(images), -1)
        for name, values in inputs.items():
            if getattr(values, "shape", None) == prompt.shape:  # it has an entry per token
                more = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}.get(name, 0 * ids)
                inputs[name] = torch.cat([values, more.to(values)], 1)
        n_kept = ids.shape[1] + 1
        if "logits_to_keep" in inspect.signature(self.model.forward).parameters:
            inputs["logits_to_keep"] = n_kept  # which only saves memory
        logits = self.model(**inputs, use_cache=False).logits[:, -n_kept:-1]
        own = log_confidences(logits).gather(2, ids[..., None])[..., 0]
        return torch.cat([own.mean(1, keepdim=True), own], 1).exp()

    def _chat(self, photo: Any) -> list[dict[str, Any]]:
        content = [{"type": "image", "image": photo}, {"type": "text", "text": self.question}]
        return [{"role": "user", "content": content}]

    def _inputs(self, images: Tensor) -> dict[str, Any]:
        pixels = (255 * images.detach().cpu().float().clamp(0, 1)).round().byte()
        chats = [self._chat(to_pil_image(one).convert("RGB")) for one in pixels]
        inputs = self.processor.apply_chat_template(
            chats, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
        return dict(inputs.to(self.model.device, dtype=self.model.dtype))

    def _generate(self, image: Tensor, limit: int) -> list[int]:
        inputs = self._inputs(image)
        whole = self.model.generate(**inputs, do_sample=False, num_beams=1, max_new_tokens=limit)
        stop = getattr(getattr(self.model, "generation_config", None), "eos_token_id", None)
        stops = stop if isinstance(stop, list | tuple) else [stop]
        generated = whole[0, inputs["input_ids"].shape[1] :].tolist()
        return [*takewhile(lambda token: token not in stops, generated)]

    def _encode(self, answer: str) -> list[int]:
        """With whatever the template puts before an answer, such as a space."""
        chat, render = self._chat(None), self.processor.apply_chat_template
        prompt = render(chat, add_generation_prompt=True)
        whole = render([*chat, {"role": "assistant", "content": [{"type": "text", "text": "@"}]}])
        gap = whole[len(prompt) : whole.rindex("@")] if whole.startswith(prompt) else ""
        return self.processor.tokenizer.encode(gap + answer.strip(), add_special_tokens=False)

    def _words(self) -> dict[int, str]:
        """By the column of their first token, which decides them."""
        words: dict[int, str] = {}
        for column, (before, token) in enumerate(
            zip(("", *self.tokens), self.tokens, strict=False), 1
        ):
            if words and before[-1:].isalnum() and token[:1].isalnum():
                words[max(words)] += token
            elif any(letter.isalnum() for letter in token):
                words[column] = token.strip()
        return words

    def _name(self, column: int) -> str:
        return self._words().get(column, self.tokens[column - 1]) if column else "the whole answer"

    def _subjects(self) -> list[int]:
        return [0, *self._words()]

    def _opening(self, photo: Tensor) -> Panel:
        return Panel(photo, f"{self.question} {self.text}")
