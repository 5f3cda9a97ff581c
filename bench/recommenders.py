"""Sparse gradients: one table's step, its backward pass too, and a whole recommender."""

import copy
import itertools
from functools import partial

import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits

from numbakern.optim import FusedAdagrad, FusedRowwiseAdagrad, FusedSparseAdam
from numbakern.speedtest.timing import OURS, Contender, Skip, race, relative_error

ROWS, WIDTH, LOOKUPS = 1_000_000, 64, 65_536
BATCHES = 8  # taken in turn, so that the rare rows are not in the cache
ARGUMENTS = {"lr": 0.01, "eps": 1e-8}
RULES = {  # our class, torch's, and FBGEMM's name
    "Adam": (FusedSparseAdam, torch.optim.SparseAdam, "ADAM"),
    "Adagrad": (FusedAdagrad, torch.optim.Adagrad, "EXACT_ADAGRAD"),
    "row-wise Adagrad": (FusedRowwiseAdagrad, None, "EXACT_ROWWISE_ADAGRAD"),
}
BAGS = (1, 16)  # lookups that are summed into one output


def skewed(rows, *shape):
    """Zipf's law: the n-th most popular row is looked up about 1 / n as often. It lies anywhere."""
    ranks = (rows ** torch.rand(shape, dtype=torch.float64)).long() - 1
    return torch.randperm(rows)[ranks]


def _checked(rule, table, ids, values, run):
    """A contender whose first step, on the first batch, is compared with the formula."""

    def error():
        rows, places = ids.unique(return_inverse=True)
        g = torch.zeros(len(rows), WIDTH, dtype=torch.float64).index_add_(
            0, places, values.double()
        )
        size = g.square().mean(1, keepdim=True).sqrt() if "row-wise" in rule else g.abs()
        before = table[rows].double()
        run(0)
        return relative_error(before - table[rows], ARGUMENTS["lr"] * g / (size + ARGUMENTS["eps"]))

    return Contender(run, torch.no_grad()(error))


def _optimizer(kind, weights):
    if kind is None:
        raise Skip("torch has none")
    table = nn.Parameter(weights.clone())
    return table, kind([table], **ARGUMENTS)


def _step(rule, kind, weights, batches):
    table, optimizer = _optimizer(kind, weights)
    values = torch.randn(BATCHES, LOOKUPS, WIDTH)
    grads = [
        torch.sparse_coo_tensor(ids[None], part, table.shape, check_invariants=True)
        for ids, part in zip(batches, values, strict=True)
    ]

    def run(turn):
        table.grad = grads[turn % BATCHES]
        optimizer.step()

    return _checked(rule, table, batches[0], values[0], run)


def _from_outputs(rule, table, batches, outputs, finish):
    upstream = torch.randn(outputs[0].shape)

    def run(turn):
        outputs[turn % BATCHES].backward(upstream, retain_graph=True)
        finish()

    values = upstream.repeat_interleave(LOOKUPS // len(upstream), 0)
    return _checked(rule, table, batches[0], values, run)


def _backward_and_step(rule, kind, weights, batches, bag):
    table, optimizer = _optimizer(kind, weights)
    outputs = [
        nn.functional.embedding(ids, table, sparse=True)
        if bag == 1
        else nn.functional.embedding_bag(ids.view(-1, bag), table, mode="sum", sparse=True)
        for ids in batches
    ]
    return _from_outputs(
        rule, table, batches, outputs, lambda: (optimizer.step(), optimizer.zero_grad())
    )


def _fbgemm(rule, weights, batches, bag):
    try:
        from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe
    except OSError as error:  # it was built for another torch
        raise Skip(str(error).strip()) from None

    spec = ROWS, WIDTH, tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU
    try:
        layer = tbe.SplitTableBatchedEmbeddingBagsCodegen(
            [spec],
            optimizer=getattr(tbe.OptimType, RULES[rule][2]),
            learning_rate=ARGUMENTS["lr"],
            eps=ARGUMENTS["eps"],
        )
    except AssertionError:
        raise Skip("it has none for the CPU") from None
    table = layer.split_embedding_weights()[0].copy_(weights)
    outputs = [layer(ids, torch.arange(0, LOOKUPS + 1, bag)) for ids in batches]
    return _from_outputs(rule, table, batches, outputs, lambda: None)


def tables(suffix=""):
    torch.manual_seed(0)
    weights, batches = torch.randn(ROWS, WIDTH) * 0.01, skewed(ROWS, BATCHES, LOOKUPS)
    for rule, (ours, theirs, _) in RULES.items():
        kinds = {OURS: ours, "torch": theirs}
        steps = {name: partial(_step, rule, kind, weights, batches) for name, kind in kinds.items()}
        yield from race(f"Sparse step{suffix}", rule, LOOKUPS, steps, 1.5)
        for bag in BAGS:
            both = {
                name: partial(_backward_and_step, rule, kind, weights, batches, bag)
                for name, kind in kinds.items()
            }
            both["FBGEMM"] = partial(_fbgemm, rule, weights, batches, bag)
            case = f"{rule}, bags of {bag}"
            yield from race(f"Sparse backward and step{suffix}", case, LOOKUPS, both, 1.5)


def _perceptron(*sizes):
    pairs = ((nn.Linear(a, b), nn.ReLU()) for a, b in itertools.pairwise(sizes))
    return nn.Sequential(*itertools.chain(*pairs))[:-1]


class Recommender(nn.Module):
    """As DLRM: dot products between the bags of each table and the embedded dense features."""

    TABLES, TABLE_ROWS, FEATURES, BATCH, BAG = 8, 100_000, 13, 1024, 8

    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(
            nn.EmbeddingBag(self.TABLE_ROWS, WIDTH, mode="sum", sparse=True)
            for _ in range(self.TABLES)
        )
        self.bottom = _perceptron(self.FEATURES, 128, WIDTH)
        self.top = _perceptron(WIDTH + (self.TABLES + 1) ** 2, 256, 64, 1)
        for table in self.tables:
            nn.init.normal_(table.weight, std=0.01)

    def forward(self, features, ids):
        dense = self.bottom(features)
        bags = [table(chosen) for table, chosen in zip(self.tables, ids, strict=True)]
        vectors = torch.stack([dense, *bags], 1)
        return self.top(torch.cat([dense, (vectors @ vectors.mT).flatten(1)], 1))


def _iteration(model, batches, for_tables, for_the_rest=None, is_sparse=True):
    model = copy.deepcopy(model)
    for table in model.tables:
        table.sparse = is_sparse
    rest = [*model.bottom.parameters(), *model.top.parameters()]
    optimizers = (
        [for_tables(model.tables.parameters()), for_the_rest(rest)]
        if for_the_rest
        else [for_tables(model.parameters())]
    )

    def run(turn):
        features, ids, labels = batches[turn % BATCHES]
        binary_cross_entropy_with_logits(model(features, ids), labels).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    return Contender(run)


def iterations(suffix=""):
    torch.manual_seed(0)
    model = Recommender()
    ids = skewed(model.TABLE_ROWS, BATCHES, model.TABLES, model.BATCH, model.BAG)
    features = torch.randn(BATCHES, model.BATCH, model.FEATURES)
    batches = list(zip(features, ids, (features[..., :1] > 0).float(), strict=True))
    size = sum(param.numel() for param in model.parameters())
    iteration = partial(_iteration, model, batches)
    for rule, dense in (("Adam", torch.optim.Adam), ("Adagrad", torch.optim.Adagrad)):
        (ours, sparse, _), fused = RULES[rule], partial(dense, fused=True)
        entrants = {
            OURS: partial(iteration, ours),
            "torch sparse and fused": partial(iteration, sparse, fused),
            "torch fused, dense gradients": partial(iteration, fused, is_sparse=False),
        }
        yield from race(f"Recommender iteration{suffix}", rule, size, entrants, 4)
