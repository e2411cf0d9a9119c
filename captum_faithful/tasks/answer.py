"""`Answer` explains which parts of an image a vision-language model's answer rests on."""

import inspect
from collections.abc import Mapping
from itertools import takewhile
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from torchvision.transforms.functional import to_pil_image

from captum_common.checks import check_integer
from captum_common.plotting import Panel
from captum_common.question import NothingToExplainError
from captum_common.score.classes import log_confidences

from .task import Task


class Answer(Task):
    """This task returns the probabilities that a vision-language model gives a fixed answer.

    The output is (B, 1 + tokens), and an explainer's `target` picks a column. Column t is the
    probability of the answer's t-th token, counted from 1, and column 0 is the geometric mean of
    those probabilities. They come from one pass, in which the model reads the question and the
    answer together (teacher forcing).

    Args:
        vlm: A Hugging Face model that takes images and text, and generates text.
        processor: The model's processor, with a chat template. It is applied to each masked image.
        image: The photo, (1, 3, H, W). Its pixels run from 0 to 1, as must those of the explainer's
            inputs and baselines.
        question: The prompt.
        answer: The text to explain. By default, the model generates its own answer, greedily.
        max_new_tokens: The most tokens that a generated answer may have.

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
        image = self._single_image(image)
        if image.min() < 0 or image.max() > 1:
            raise ValueError(
                "Answer takes pixels from 0 to 1, and runs the processor itself. Pass the photo "
                "without any normalisation."
            )
        self.processor = processor
        self.question = question
        # Explainers that make images of their own look up the model's normalisation in this
        # attribute. A mean of 0 and a std of 1 leave the pixels as they are.
        self.preprocess_cfg = {"mean": 0.0, "std": 1.0}

        if answer is None:
            max_new_tokens = check_integer("max_new_tokens", max_new_tokens)
            with self._setting_up():
                token_ids = self._generate_answer(image, max_new_tokens)
        else:
            token_ids = self._encode_answer(answer)
        tokenizer = processor.tokenizer
        token_ids = [token for token in token_ids if token not in tokenizer.all_special_ids]
        self.text: str = tokenizer.decode(token_ids).strip()
        if not self.text:
            raise NothingToExplainError(
                "The answer is empty. Ask another question, or pass answer=."
            )
        self.tokens: tuple[str, ...] = tuple(tokenizer.decode([token]) for token in token_ids)
        # Autograd refuses tensors that were made in inference mode.
        with torch.inference_mode(False):
            self.register_buffer("token_ids", torch.tensor(token_ids))

    def forward(self, images: Tensor) -> Tensor:
        """Return the probabilities of the whole answer and of each token, (B, 1 + tokens)."""
        prompt = self._prompt_inputs(images)
        answer_ids = self.token_ids.to(prompt["input_ids"].device).expand(len(images), -1)
        inputs = _with_answer(prompt, answer_ids)

        # Each position predicts the next token. So for an answer of n tokens, we keep the last
        # n + 1 positions, and then drop the final one.
        n_positions = len(self.token_ids) + 1
        if "logits_to_keep" in inspect.signature(self.model.forward).parameters:
            inputs["logits_to_keep"] = n_positions  # This only saves memory.
        logits = self.model(**inputs, use_cache=False).logits[:, -n_positions:-1]

        per_token = log_confidences(logits).gather(2, answer_ids.unsqueeze(2)).squeeze(2)
        whole_answer = per_token.mean(dim=1, keepdim=True)
        return torch.cat([whole_answer, per_token], dim=1).exp()

    def _chat(self, photo: Image.Image | None) -> list[dict[str, Any]]:
        """Return a conversation in which the user asks the question about this photo."""
        content = [{"type": "image", "image": photo}, {"type": "text", "text": self.question}]
        return [{"role": "user", "content": content}]

    def _prompt_inputs(self, images: Tensor) -> dict[str, Any]:
        """Return the model's keyword arguments for the question about each of the images."""
        pixels = images.detach().cpu().float().clamp(0, 1)
        byte_images = (255 * pixels).round().byte()
        chats = [self._chat(to_pil_image(image).convert("RGB")) for image in byte_images]
        inputs = self.processor.apply_chat_template(
            chats, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
        return dict(inputs.to(self.model.device, dtype=self.model.dtype))

    def _generate_answer(self, image: Tensor, max_new_tokens: int) -> list[int]:
        """Return the token ids of the model's greedy answer, up to its first end-of-text token."""
        inputs = self._prompt_inputs(image)
        sequences = self.model.generate(
            **inputs, do_sample=False, num_beams=1, max_new_tokens=max_new_tokens
        )
        prompt_length = inputs["input_ids"].shape[1]
        generated = sequences[0, prompt_length:].tolist()

        config = getattr(self.model, "generation_config", None)
        end_ids = getattr(config, "eos_token_id", None)
        if not isinstance(end_ids, list | tuple):
            end_ids = [end_ids]
        return list(takewhile(lambda token: token not in end_ids, generated))

    def _encode_answer(self, answer: str) -> list[int]:
        """Return the token ids of the user's answer.

        A chat template may put something between the prompt and an answer, such as a space, and
        that separator changes the first token. Applying the template to a placeholder reveals it.
        """
        placeholder = "@"
        chat = self._chat(photo=None)
        reply = {"role": "assistant", "content": [{"type": "text", "text": placeholder}]}
        prompt = self.processor.apply_chat_template(chat, add_generation_prompt=True)
        conversation = self.processor.apply_chat_template([*chat, reply])
        separator = ""
        if conversation.startswith(prompt):
            separator = conversation[len(prompt) : conversation.rindex(placeholder)]
        return self.processor.tokenizer.encode(separator + answer.strip(), add_special_tokens=False)

    def _words(self) -> dict[int, str]:
        """Return a mapping from the column of each word's first token to the whole word.

        The first token is the one to explain, since the model can predict the rest of the word from
        it, with little need of the image.
        """
        words: dict[int, str] = {}
        word_column = 0
        previous_token = ""
        for column, token in enumerate(self.tokens, start=1):
            continues_word = previous_token[-1:].isalnum() and token[:1].isalnum()
            if continues_word:
                words[word_column] += token
            elif any(character.isalnum() for character in token):
                word_column = column
                words[word_column] = token.strip()
            previous_token = token
        return words

    def _column_name(self, column: int) -> str:
        if column == 0:
            return "the whole answer"
        return self._words().get(column, self.tokens[column - 1])

    def _default_columns(self) -> list[int]:
        return [0, *self._words().keys()]

    def _photo_panel(self, photo: Tensor) -> Panel:
        return Panel(photo, f"{self.question} {self.text}")


def _with_answer(prompt: Mapping[str, Any], answer_ids: Tensor) -> dict[str, Any]:
    """Return the prompt's inputs, with each per-token tensor extended to cover the answer."""
    inputs = dict(prompt)
    for name, values in prompt.items():
        has_entry_per_token = getattr(values, "shape", None) == prompt["input_ids"].shape
        if not has_entry_per_token:
            continue
        if name == "input_ids":
            continuation = answer_ids
        elif name == "attention_mask":
            continuation = torch.ones_like(answer_ids)
        else:
            # An input such as `token_type_ids` marks the image's tokens, and has 0 for text.
            continuation = torch.zeros_like(answer_ids)
        inputs[name] = torch.cat([values, continuation.to(values)], dim=1)
    return inputs
