"""This module holds what the tests of an inspection give, and puts it into words."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from PIL import Image

from .cues import Change, Cue, UsersFunction, UsersPicture
from .studio import Box
from .trials import Effect

# A cue was found in this run, named by the user, or taken from an earlier inspection.
Origin = Literal["found", "suspect", "retest"]

_MARK_KINDS = ("fixed place", "recurring pattern")
_WHY_NOT_THE_OBJECT = {
    "fixed place": "It is exactly the same in many images, which an object never is.",
    "recurring pattern": "It is exactly the same in many images, which an object never is.",
    "border": "It is exactly the same in many images, and lies at their rim.",
    "outside the boxes": "It lies outside the object's boxes.",
    "suspect": "You have named it as a suspect.",
}
_OF_THE_WHOLE_IMAGE = "It is a property of the whole image."


class Example(NamedTuple):
    """An example is an image of another class, as data URLs: without a cue, and with it."""

    file: str
    url: str
    altered_url: str
    is_turned: bool


class Words(NamedTuple):
    """These are the phrases with which sentences speak of a cue.

    Attributes:
        subject: The cue itself, as in "the model relies on ...".
        action: What was done to the other images, as the start of a sentence.
        treatment: The same, as in "once we had ...".
    """

    subject: str
    action: str
    treatment: str


@dataclass(frozen=True)
class Outcome:
    """An outcome is one cue that was tested for one class, whether it was confirmed or not.

    Attributes:
        class_name: The class that it may speak for.
        kind: As in `Finding`.
        origin: Where the cue came from.
        cue: The cue.
        effect: What it did to the images of other classes.
        box: Its place in shares of the file, if it has a fixed one.
        removal: The fall of the log-odds without it, and the error, if it can be removed.
        examples: A few images for the page.
        earlier_effect: In a retest, what it did to the earlier model.
        files: The images that hold it.
        n_in_class: How many of those are of the class.
        class_size: The number of the class's images.
    """

    class_name: str
    kind: str
    origin: Origin
    cue: Cue
    effect: Effect
    box: Box | None = None
    removal: tuple[float, float] | None = None
    examples: Sequence[Example] = ()
    earlier_effect: Effect | None = None
    files: Sequence[str] = ()
    n_in_class: int = 0
    class_size: int = 0

    @property
    def words(self) -> Words:
        if isinstance(self.cue, UsersPicture | UsersFunction):
            name = self.cue.name
            return Words(name, f"Applying {name}", f"applied {name}")
        if isinstance(self.cue, Change):
            word = self.cue.word
            return Words(f"an image being {word}", f"Being {word}", f"made them {word}")
        if self.kind in _MARK_KINDS:
            return Words("a mark", "Pasting this mark", "pasted that mark into them")
        if self.kind == "border":
            return Words("a border", "Pasting this border", "pasted that border into them")
        return Words(
            "the background", "Pasting this background", "pasted that background into them"
        )

    @property
    def why_not_the_object(self) -> str:
        return _WHY_NOT_THE_OBJECT.get(self.kind, _OF_THE_WHOLE_IMAGE)

    def __str__(self) -> str:
        effect = self.effect
        sentence = (
            f"{self.words.action} turns {effect.turned:.0%} of the other images into "
            f"'{self.class_name}', and moves its log-odds by {effect.shift:+.1f}."
        )
        if isinstance(self.cue, Change) and effect.is_confirmed:
            start = f"Images that are {self.cue.word} are called '{self.class_name}'."
            sentence = f"{start} {sentence}"
        if not effect.is_confirmed:
            sentence += " That does not confirm a shortcut."
        if self.earlier_effect is not None:
            sentence += f" It turned {self.earlier_effect.turned:.0%} in the earlier inspection."
        return sentence


@dataclass(frozen=True, kw_only=True)
class Finding:
    """A finding is a cue that sways the model, and is not the object. `str()` describes it.

    Attributes:
        class_name: The class that it speaks for.
        kind: For a mark, "fixed place", "recurring pattern" or "border". For a property of the
            whole image, "colour", "brightness", "contrast", "saturation", "sharpness", "noise" or
            "JPEG quality". Otherwise "outside the boxes", or "suspect" for one of the user's.
        shift: How far it raises the class's log-odds in other classes' images, beyond a control.
        shift_error: The standard error of that.
        turned: How much larger the share of those images that are called the class is with it.
        earlier_turned: In a retest, the same share for the earlier model, and otherwise None.
        files: The images that hold it. For a property, these are only the class's.
        box: x0, y0, x1, y1 in shares of the image, or None if it has no fixed place.
        images_affected: How many of the class's images hold it.
        images_checked: The number of the class's images.
        removal: How far the class's log-odds fall without it, beyond the control's fall. It is NaN
            for what cannot be removed, such as a blur.
        removal_error: The standard error of that.
        pasting: The share of other classes' images that it turns, beyond the control's.
        pasting_error: The standard error of that.
        not_the_object: What sets it apart from the class's object.
    """

    class_name: str
    kind: str
    shift: float
    shift_error: float
    turned: float
    earlier_turned: float | None
    files: tuple[str, ...] = field(repr=False)
    box: Box | None
    images_affected: int
    images_checked: int
    removal: float = field(compare=False)
    removal_error: float = field(compare=False)
    pasting: float
    pasting_error: float
    not_the_object: str
    _outcome: Outcome = field(repr=False, compare=False)

    def transform(self, image: Image.Image) -> Image.Image:
        """Return an image with this cue, to train with. torch's generator chooses a mark's place.

        A mark or a blur is scaled with the image, so apply it after your resize and crop. Noise,
        JPEG quality and your own suspects are meant for the file's image, so apply those before.

        Examples:
            >>> augmentation = transforms.RandomApply([finding.transform], p=0.5)
        """
        return self._outcome.cue.transform(image.convert("RGB")).convert(image.mode)

    def __str__(self) -> str:
        return str(self._outcome)


def finding_of(outcome: Outcome) -> Finding:
    """Return an outcome in the form that users get."""
    effect = outcome.effect
    removal, removal_error = outcome.removal or (math.nan, math.nan)
    return Finding(
        class_name=outcome.class_name,
        kind=outcome.kind,
        shift=effect.shift,
        shift_error=effect.shift_error,
        turned=effect.turned,
        earlier_turned=None if outcome.earlier_effect is None else outcome.earlier_effect.turned,
        files=tuple(outcome.files),
        box=outcome.box,
        images_affected=outcome.n_in_class,
        images_checked=outcome.class_size,
        removal=removal,
        removal_error=removal_error,
        pasting=effect.with_cue - effect.with_control,
        pasting_error=effect.turned_error,
        not_the_object=outcome.why_not_the_object,
        _outcome=outcome,
    )


def confirmed(outcomes: Sequence[Outcome]) -> list[Outcome]:
    """Return the confirmed outcomes, the strongest first, but no retest that was found anew."""
    passed = [outcome for outcome in outcomes if outcome.effect.is_confirmed]
    found = {(each.class_name, each.words.subject) for each in passed if each.origin == "found"}
    distinct = [
        each
        for each in passed
        if each.origin != "retest" or (each.class_name, each.words.subject) not in found
    ]
    return sorted(distinct, key=lambda each: (each.effect.turned, each.effect.shift), reverse=True)
