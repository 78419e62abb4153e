"""Times GEMM plans where they run: in a network's graph, with cold code and weights, and under dependent launch."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from tuning.sweep_gemm import Timings, rivals
from tuning.synthetic_network import RandomDecoder, RandomSource, Shape, entries, pages_of
from tuning.variants import Variants, choosing
from warpnet.backends.cuda.compiler import lower
from warpnet.backends.cuda.interface.gemm import GemmParams
from warpnet.backends.cuda.launch import Launch
from warpnet.backends.cuda.ops.linear.fold import NormFolder
from warpnet.backends.cuda.ops.linear.gemm_plans import Gemm, GemmPlan
from warpnet.backends.cuda.target import ceil_div
from warpnet.checkpoint import Config
from warpnet.core import ops
from warpnet.core.operands import Heads, Norm, Sequences
from warpnet.core.paging import TokenHistory
from warpnet.core.program import record
from warpnet.core.tensor import Tensor
from warpnet.engine.step import pack, shape_of, unpack
from warpnet.models import vit_style
from warpnet.models.builder import Builder
from warpnet.models.families import bert
from warpnet.models.layers import Block, Forward, Mlp, SelfAttention, run_blocks

_MOST_LAYERS = 5
_COLD_BYTES = 120e6  # weights this large have left L2 before they are read again
_CONTEXT, _LONGEST_PROMPT = 100, 1024  # tokens, few enough for attention to be a small part of a step
_LONG_MICROSECONDS = 100


class EncoderPass(NamedTuple):
    """An encoder's blocks on a batch: BERT's, or with `norm_first` ViT's, which if `gated` are ModernBERT's."""

    width: int
    inner: int
    head_size: int
    sequences: int
    length: int
    norm_first: bool = False
    gated: bool = False

    def variants(self, source: RandomSource) -> list[Variants]:
        """Its one program, with the norms folded as a loaded model's are."""
        build = Builder(Config({}, "a synthetic encoder"), source, "float16")
        blocks, forward = [self._block(build) for _ in range(_MOST_LAYERS)], Forward(Sequences(self.sequences))
        inputs = [((self.sequences * self.length, self.width), build.dtype)]
        program = record(lambda x: [run_blocks(blocks, x, forward)], source.backend, inputs)
        return [Variants(source, NormFolder().fold(program))]

    def _block(self, build: Builder) -> Block:
        width, inner, heads = self.width, self.inner, self.width // self.head_size
        qkv, out = (build.linear({"attention": rows}, width, bias=True) for rows in (3 * width, width))
        attention = SelfAttention(Heads(heads, heads, self.head_size), qkv, out)
        up_rows = {"gate": inner, "up": inner} if self.gated else {"up": inner}
        up = build.linear(up_rows, width, bias=True, activation="gelu", gated=self.gated)
        mlp = Mlp(up, build.linear({"down": width}, inner, bias=True))
        if self.norm_first:
            return vit_style.Block(Norm("layer", 1e-5), attention, Norm("layer", 1e-5), mlp)
        return bert.Block(attention, build.layer_norm("norm", width, 1e-5), mlp, build.layer_norm("norm", width, 1e-5))


class DecoderPass(NamedTuple):
    """A step of about `rows` rows, of decodes or else of prompts."""

    shape: Shape
    rows: int
    prompts: bool = False
    with_head: bool = True

    def variants(self, source: RandomSource) -> list[Variants]:
        """A few of its blocks, and then its LM head on as many rows."""
        batch = ceil_div(self.rows, _LONGEST_PROMPT) if self.prompts else self.rows
        length = self.rows // batch if self.prompts else _CONTEXT
        layer_bytes = 2 * self.shape.width * (3 * self.shape.width + 3 * self.shape.inner)
        layers = min(max(round(_COLD_BYTES / layer_bytes), 2), _MOST_LAYERS)
        model = RandomDecoder(source, self.shape._replace(layers=layers), pages_of(batch, length))
        step = entries(batch, length, prompts=self.prompts)
        network, cache, shape = model.network, model.steps.cache, shape_of(step)

        def blocks(packed: Tensor) -> list[Tensor]:
            inputs = unpack(shape, 1, packed)
            (table,), caches = inputs.tables, model.steps.layout.caches(cache, inputs.tables)
            ids = ops.Feed(TokenHistory(cache.tokens, table), shape.rows, inputs.ids).run()
            return [network.stream(ids, Forward(table.sequences, inputs.positions, caches))]

        packed, stream = pack(step, shape), ((shape.rows, self.shape.width), "float32")
        found = [Variants(source, record(blocks, source.backend, [(packed.shape, "int32")]), packed)]
        if self.with_head:
            found.append(Variants(source, record(lambda x: [network.logits_of(x)], source.backend, [stream])))
        return found


def _lowered(variants: Variants, plans: Mapping[Gemm, GemmPlan]) -> tuple[list[Launch], list[Gemm | None]]:
    """The launches with these plans, and the problem of each one that is a GEMM."""
    program, seen = variants.program, []

    def choose(problem: Any, usual: Any) -> Any:
        if not isinstance(problem, Gemm):
            return usual
        seen.append(problem)
        return plans.get(problem, usual)

    with choosing(choose):
        groups = lower(program.nodes, program.inputs, variants.backend.target, in_graph=True)
    launches = [launch for group in groups for launch in group]
    return launches, [seen.pop(0) if isinstance(launch.params, GemmParams) else None for launch in launches]


def times(variants: Variants, timing: Any) -> Iterator[Timings]:
    """Each GEMM that most layers have, under each of its `rivals`. `timing` is `benchmarks.harness.timing`.

    A plan also speeds or slows the launches that it overlaps, so its time is the usual plan's plus what it adds to the
    whole graph's. Other GEMMs that are long are left out of that graph, since their jitter would hide the difference.
    """
    launches, problems = _lowered(variants, {})
    counts, usual = Counter(filter(None, problems)), variants.graph(launches)
    timing.replay_times([usual], rounds=1)  # loads the kernels, and waits for the weights
    lasted = np.median(timing.launch_times([usual] * 3, len(launches)), axis=0)
    for problem, count in counts.items():
        if 2 * count <= max(counts.values()):  # only the first or the last layer has it
            continue
        kept = [
            index
            for index, other in enumerate(problems)
            if other in (None, problem) or not lasted[index] > _LONG_MICROSECONDS
        ]
        plans = rivals(problem, variants.backend.target)
        lowered = [launches, *(_lowered(variants, {problem: plan})[0] for plan in plans)]
        usual_time, *others = timing.replay_times([variants.graph([own[index] for index in kept]) for own in lowered])
        added = (np.array(others) - usual_time) / count
        own_time = np.nanmedian(lasted[[other == problem for other in problems]])
        yield problem, dict(zip(plans, (max(own_time, -2 * added.min()) + added).tolist(), strict=True))
