"""This module hands the tests of an inspection to the workers, and gathers what they find."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch.nn.functional import adaptive_avg_pool2d
from tqdm.auto import tqdm

from ..evaluation.executors import Executor
from ..evaluation.results import Results
from ..evaluation.store import Store
from ..reporting.pictures import heat_map
from .cues import Cue
from .evidence import Group
from .findings import Example, Outcome
from .jobs import FEWEST_RECIPIENTS, ClassJob, CueJob, Job, Numbered, SearchJob
from .records import group_from, outcome_from
from .selection import (
    MOST_RECIPIENTS,
    Seen,
    by_class,
    classes_to_examine,
    members_of,
    recipients_for,
)
from .trials import Effect

_HEAT_CELLS = 40
_IMAGES_PER_SEARCH = 64


class Tested(NamedTuple):
    """This is all that the tests have found.

    Attributes:
        outcomes: Every cue that was tested, whether it was confirmed or not.
        evidence: The groups of evidence of each class that was examined, by its index.
        untested: The reason for each class that was not searched for shortcuts, by its index.
        grouped_by: The words for what has grouped the evidence.
    """

    outcomes: Sequence[Outcome]
    evidence: Mapping[int, Sequence[Group]]
    untested: Mapping[int, str]
    grouped_by: str | None

    @property
    def searched_classes(self) -> list[int]:
        return [index for index in self.evidence if index not in self.untested]


@dataclass(frozen=True)
class Tester:
    """A tester runs the jobs that the results file does not hold yet."""

    store: Store
    executor: Executor
    results: Results
    seen: Sequence[Seen]
    show_progress: bool

    def run(
        self,
        method: str,
        explained: Sequence[Seen],
        suspects: Sequence[Cue],
        earlier: Sequence[Outcome],
    ) -> Tested:
        """Test the user's suspects and the earlier outcomes, and then examine every class."""
        outcomes = self._given_outcomes(suspects, earlier)
        classes = classes_to_examine(self.seen)
        jobs = [self._class_job(index, method, explained) for index in classes]
        evidence = {}
        untested = {}
        grouped_by = None
        for index, result in zip(classes, self._results_of(jobs, "Testing classes"), strict=True):
            outcomes += map(outcome_from, result["outcomes"])
            evidence[index] = [group_from(entry) for entry in result["evidence"]]
            if result["evidence"]:
                grouped_by = result["grouped_by"]
            if result["untested"]:
                untested[index] = result["untested"]
        for index in self.results.settings["class_indices"].values():
            if index not in evidence:
                untested[index] = "None of its images was predicted."
        return Tested(self._with_files(outcomes), evidence, untested, grouped_by)

    def _class_job(self, index: int, method: str, explained: Sequence[Seen]) -> ClassJob:
        mapped = []
        for image in explained:
            if image.predicted == index:
                heat = torch.from_numpy(heat_map(self.results, method, image.item.name))
                mapped.append((image, adaptive_avg_pool2d(heat[None], _HEAT_CELLS)[0]))
        return ClassJob(
            index, members_of(index, self.seen), recipients_for(index, self.seen), mapped
        )

    def _given_outcomes(self, suspects: Sequence[Cue], earlier: Sequence[Outcome]) -> list[Outcome]:
        """Test the cues that the user has named, and those of an earlier inspection."""
        names = self.results.settings["class_names"]
        jobs = [CueJob(cue, None, [], self.seen[:MOST_RECIPIENTS]) for cue in suspects]
        for outcome in earlier:
            index = names.index(outcome.class_name)
            members = members_of(index, self.seen)
            jobs.append(CueJob(outcome.cue, index, members, recipients_for(index, self.seen)))
        if any(len(job.recipients) < FEWEST_RECIPIENTS for job in jobs):
            raise ValueError(
                f"A suspect or a retest needs {FEWEST_RECIPIENTS} or more images of other classes "
                "to be put into. Add images, or raise --limit."
            )

        outcomes = []
        templates = [*[None] * len(suspects), *earlier]
        results = self._results_of(jobs, "Testing suspects")
        for job, template, result in zip(jobs, templates, results, strict=True):
            effect = Effect(**result["effect"])
            outcome = Outcome(names[result["class_index"]], "suspect", "suspect", job.cue, effect)
            if template is not None:
                outcome = replace(
                    template,
                    origin="retest",
                    effect=effect,
                    earlier_effect=template.effect,
                    removal=None,
                )
            examples = [Example(*example) for example in result["examples"]]
            outcomes.append(replace(outcome, examples=examples))
        return outcomes

    def _with_files(self, outcomes: Sequence[Outcome]) -> list[Outcome]:
        """Search all the images for the cues that were confirmed or given."""
        names = self.results.settings["class_names"]
        sought = [each for each in outcomes if each.effect.is_confirmed or each.origin != "found"]
        if not sought:
            return list(outcomes)
        cues = [(outcome.cue, names.index(outcome.class_name)) for outcome in sought]
        starts = range(0, len(self.seen), _IMAGES_PER_SEARCH)
        jobs = [SearchJob(cues, self.seen[start : start + _IMAGES_PER_SEARCH]) for start in starts]
        files_by_job = list(self._results_of(jobs, "Listing files"))

        images_by_class = by_class(self.seen)
        completed = [
            each for each in outcomes if not each.effect.is_confirmed and each.origin == "found"
        ]
        for number, (outcome, (_, index)) in enumerate(zip(sought, cues, strict=True)):
            files = {name for files in files_by_job for name in files[number]}
            own = images_by_class.get(index, [])
            n_in_class = sum(image.item.name in files for image in own)
            completed.append(
                replace(outcome, files=sorted(files), n_in_class=n_in_class, class_size=len(own))
            )
        return completed

    def _results_of(self, jobs: Sequence[Job], title: str) -> Iterator[Any]:
        """Run the jobs that are not stored, and then yield every job's result in order."""
        checksums = self.store.checksums()
        keys = [job.key(checksums) for job in jobs]
        results = {number: self.store.test_result(key) for number, key in enumerate(keys) if key}
        to_do = [
            Numbered(number, job) for number, job in enumerate(jobs) if results.get(number) is None
        ]
        finished = self.executor.run_jobs(to_do) if to_do else []
        is_silent = not (self.show_progress and to_do)
        for number, result in tqdm(finished, title, len(to_do), disable=is_silent):
            # A new result goes through JSON too, so that it equals one that a later run reads.
            results[number] = text = json.dumps(result)
            if key := keys[number]:
                self.store.commit_test_result(key, text)
        return (json.loads(results[number] or "") for number in range(len(jobs)))
