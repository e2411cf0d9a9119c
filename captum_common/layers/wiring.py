"""This module records which modules feed which, and so finds a model's parallel branches.

It follows the tensors through one forward pass, and needs no gradient. A "node" is one run of a
module. A set of nodes "cuts" the model if every path from the image to the output crosses it. A
map from layers that do not cut the model would leave out whatever the other paths read.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from ..storage import leaves_of

# These functions take nothing but the shape, the type or the device from their later arguments.
_COPY_A_FORM = ("to", "type_as", "view_as", "reshape_as", "expand_as")


class Node(NamedTuple):
    """A node is a module, and the number of times that it had run before in the same pass."""

    module: nn.Module | None
    turn: int


IMAGE = Node(None, 0)
OUTPUT = Node(None, 1)
Links = Mapping[Node, Collection[Node]]


class Wiring:
    """A wiring is the graph of the nodes, from `IMAGE` to `OUTPUT`."""

    def __init__(self, parents: Links) -> None:
        """`parents` gives for each node the nearest nodes whose outputs it was computed from."""
        self._parents = parents
        self._children: dict[Node, set[Node]] = defaultdict(set)
        for node, own_parents in parents.items():
            for parent in own_parents:
                self._children[parent].add(node)

    def before(self, node: Node) -> set[Node]:
        """Return the nodes whose outputs reach this one."""
        return _reachable(self._parents, node)

    def after(self, node: Node) -> set[Node]:
        """Return the nodes that this one's output reaches."""
        return _reachable(self._children, node)

    def bypassing(self, cut: Collection[Node]) -> set[Node]:
        """Return the nodes on the paths that avoid the cut. With no such path, there are none."""
        from_image = _reachable(self._children, IMAGE, cut)
        to_output = _reachable(self._parents, OUTPUT, cut)
        return from_image & (to_output | {OUTPUT})


class Follower(TorchFunctionMode):
    """This mode labels each tensor that is computed from the image with the nodes it came from.

    Attributes:
        parents: The graph so far, as `Wiring` takes it.
    """

    def __init__(self, image: Tensor) -> None:
        super().__init__()
        self.parents: dict[Node, frozenset[Node]] = {}
        self._labels = WeakTensorKeyDictionary({image: frozenset([IMAGE])})

    def passed_through(self, node: Node, output: Tensor) -> Tensor:
        """Note a node's output, and return a copy of it for the model to go on with.

        A module may return its own input. Labelling that would hide a path around the module.
        """
        self.parents[node] = self._labels_of([output])
        copy = output.clone()
        self._labels[copy] = frozenset([node])
        return copy

    def note_output(self, output: object) -> None:
        self.parents[OUTPUT] = self._labels_of(leaves_of(output))

    def __torch_function__(
        self, func: Callable[..., Any], _types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        written = args[0] if name == "__setitem__" else result
        tensors = [value for value in leaves_of(written) if isinstance(value, Tensor)]
        takes_only_form = name.startswith("new_") or name.endswith("_like")
        if not tensors or takes_only_form:
            return result

        labels = self._labels_of(leaves_of(args[:1] if name in _COPY_A_FORM else [args, kwargs]))
        for tensor in tensors:
            self._labels[tensor] = labels
            is_written_in_place = len(args) > 0 and tensor is args[0]
            if is_written_in_place and tensor._base is not None:
                self._labels[tensor._base] = labels
        return result

    def _labels_of(self, values: Iterable[object]) -> frozenset[Node]:
        labels: frozenset[Node] = frozenset()
        for value in values:
            if isinstance(value, Tensor):
                labels |= self._labels.get(value, frozenset())
                if value._base is not None:
                    labels |= self._labels.get(value._base, frozenset())
        return labels


def _reachable(links: Links, start: Node, barrier: Collection[Node] = ()) -> set[Node]:
    """Return the nodes to which links lead from the start, without entering the barrier."""
    reached: set[Node] = set()
    frontier = [start]
    while frontier:
        for node in links.get(frontier.pop(), ()):
            if node not in reached and node not in barrier:
                reached.add(node)
                frontier.append(node)
    return reached
