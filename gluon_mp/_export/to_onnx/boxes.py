"""Translates the operators that end a detector: anchors, decoding and non-maximum suppression."""

import numpy as np
from mxnet import nd

from .builder import Builder, UnsupportedSetting, translates


@translates("_contrib_box_nms")
def _box_nms(n: Builder) -> str:
    """MXNet returns the rows that survive, the best first, and fills the rest with -1.

    In stock's translation, boxes suppress those of other classes too.
    """
    layout = n.require("in_format", "corner", "center")
    if n.get("out_format", "corner") != layout:
        raise UnsupportedSetting("in_format and out_format differ")
    count, width = n.shape[-2:]
    limit = min(count, n.get("topk", -1))
    if limit == 0:
        return n.inputs[0]
    limit, id_index = count if limit < 0 else limit, n.get("id_index", -1)

    rows = n.reshape(n.inputs[0], [-1, count, width])
    scores, lowest = _column(n, rows, n.get("score_index", 1)), n.constant(-np.inf)
    is_valid = n.make("Greater", scores, n.constant(n.get("valid_thresh", 0)))
    if id_index >= 0:
        background = n.constant(n.get("background_id", -1))
        is_other = n.make("Equal", _column(n, rows, id_index), background)
        is_valid = n.make("And", is_valid, n.make("Not", is_other))
    rows, scores = _best_first(n, rows, n.make("Where", is_valid, scores, lowest), limit)
    is_valid, overlap = n.make("Greater", scores, lowest), n.get("overlap_thresh", 0.5)
    kept = _survivors(n, rows, is_valid, limit, id_index, overlap, layout)
    rows, kept = _best_first(n, rows, kept, limit)
    is_kept = n.unsqueeze(n.make("Greater", kept, n.constant(0)), 2)
    rows = n.make("Where", is_kept, rows, n.constant(-1))
    padding = n.integers([0, 0, 0, 0, count - limit, 0])
    return n.as_result(n.make("Pad", rows, padding, n.constant(-1)))


@translates("_contrib_MultiBoxPrior")
def _anchors(n: Builder) -> str:
    """The anchors depend only on the size of the input, which is fixed."""
    image = nd.zeros((1, 1, *n.operands[0].shape[2:]))
    return n.constant(nd.contrib.MultiBoxPrior(image, **n.attrs).asnumpy())


@translates("_contrib_MultiBoxDetection")
def _detections(n: Builder) -> str:
    """Gives rows of class, score and corners, the best first. A dropped row has the class -1."""
    count, overlap, topk = n.shape[1], n.get("nms_threshold", 0.5), n.get("nms_topk", -1)
    if not 0 < overlap <= 1:
        raise UnsupportedSetting(f"nms_threshold={overlap}")
    limit, none = min(topk, count) if topk > 0 else count, n.constant(-1)
    classes = n.make("Transpose", n.inputs[0], perm=[0, 2, 1])
    classes = n.slice(classes, 1, n.operands[0].shape[1], 2)  # class 0 is the background
    scores, ids = n.make_several(2, "TopK", classes, n.integers([1]))
    rows = n.make("Concat", n.cast(ids, np.float32), scores, _decoded(n, count), axis=2)
    is_valid = n.make("GreaterOrEqual", scores, n.constant(n.get("threshold", 0.01)))
    rows = n.make("Where", is_valid, rows, none)
    best, _ = _best_first(n, rows, _column(n, rows, 1), limit)
    is_valid = n.make("Greater", _column(n, best, 0), none)
    # MXNet drops a box whose overlap equals the threshold, and ONNX keeps it.
    overlap = np.nextafter(np.float32(overlap), np.float32(0))
    kept = _survivors(n, best, is_valid, limit, 0, overlap, "corner")
    ids = n.make("Where", n.make("Greater", kept, n.constant(0)), _column(n, best, 0), none)
    ids = n.make("Pad", n.unsqueeze(ids, 2), n.integers([0, 0, 0, 0, count - limit, 0]), none)
    # After the best rows, MXNet leaves the valid ones in the anchors' order.
    unsorted, _ = _best_first(n, rows, n.make("Min", _column(n, rows, 0), n.constant(0)), count)
    rows = n.make("Concat", best, n.slice(unsorted, limit, count, 1), axis=1)
    return n.make("Concat", ids, n.slice(rows, 1, 6, 2), axis=2)


def _decoded(n: Builder, count: int) -> str:
    """The corners of MultiBoxDetection's boxes, from its anchors and the predicted offsets."""
    variances, half = n.constant(n.get("variances", (0.1, 0.1, 0.2, 0.2))), n.constant(0.5)
    offsets = n.make("Mul", n.reshape(n.inputs[1], [0, count, 4]), variances)
    low, high = n.slice(n.inputs[2], 0, 2, 2), n.slice(n.inputs[2], 2, 4, 2)
    size, centre = n.make("Sub", high, low), n.make("Mul", n.make("Add", low, high), half)
    centre = n.make("Add", centre, n.make("Mul", n.slice(offsets, 0, 2, 2), size))
    reach = n.make("Mul", n.make("Exp", n.slice(offsets, 2, 4, 2)), n.make("Mul", size, half))
    corners = n.make("Concat", n.make("Sub", centre, reach), n.make("Add", centre, reach), axis=2)
    return n.make("Clip", corners, n.constant(0), n.constant(1)) if n.get("clip", True) else corners


def _column(n: Builder, rows: str, index: int) -> str:
    return n.make("Gather", rows, n.integers(index), axis=2)


def _best_first(n: Builder, rows: str, scores: str, limit: int) -> tuple[str, str]:
    """The `limit` best rows of each image, and their scores. Ties keep their order."""
    values, order = n.make_several(2, "TopK", scores, n.integers([limit]))
    return n.make("GatherND", rows, n.unsqueeze(order, 2), batch_dims=1), values


def _survivors(
    n: Builder, rows: str, is_valid: str, count: int, id_index: int, overlap: float, layout: str
) -> str:
    """Runs non-maximum suppression on `count` sorted rows an image.

    The result has each row's rank, from `count` down to 1, or 0 if it is suppressed or not valid.
    """
    zero = n.constant(0)
    ranks = n.make("Where", is_valid, n.constant(np.arange(count, 0, -1)), zero)
    by_class = n.unsqueeze(ranks, 1)
    if id_index >= 0 and not n.get("force_suppress"):
        ids = n.cast(n.cast(_column(n, rows, id_index), np.int64), np.float32)
        by_class = n.make("Where", _one_hot(n, ids), by_class, zero)
    selected = n.make(
        "NonMaxSuppression",
        _boxes(n, rows, layout),
        by_class,
        n.integers([count]),
        n.constant([overlap]),
        n.constant([0.5]),
        center_point_box=int(layout == "center"),
    )
    places = n.make("Gather", selected, n.integers([0, 2]), axis=1)  # of image, class and box
    nothing = n.make("Mul", ranks, zero)
    return n.make("ScatterND", nothing, places, n.make("GatherND", ranks, places))


def _one_hot(n: Builder, ids: str) -> str:
    """From class ids of shape (image, box) to booleans of shape (image, class, box)."""
    classes = n.make("Unique", n.reshape(ids, [-1]))
    return n.make("Equal", n.unsqueeze(ids, 1), n.unsqueeze(classes, 1))


def _boxes(n: Builder, rows: str, layout: str) -> str:
    """The coordinates. A box that is inside out is made empty, since ONNX would flip it."""
    start = n.get("coord_start", 2)
    first, second = n.slice(rows, start, start + 2, 2), n.slice(rows, start + 2, start + 4, 2)
    least = first if layout == "corner" else n.constant(0)
    return n.make("Concat", first, n.make("Max", second, least), axis=2)
