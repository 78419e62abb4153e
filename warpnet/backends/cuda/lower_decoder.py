"""Turns the ops that only decoders use into launches, and leaves the rest to `Lowering`."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from warpnet.backends.cuda import launch as enums
from warpnet.backends.cuda.choose_attention import Attend
from warpnet.backends.cuda.choose_decode import GROUP, Decode, choose_decode
from warpnet.backends.cuda.choose_project import Projection, ProjectPlan, choose_norm, choose_project
from warpnet.backends.cuda.gemm_plans import ceil_div
from warpnet.backends.cuda.launch import Launch, is_aligned, is_constant, scratch, shifted
from warpnet.backends.cuda.lower import Lowering, rotary_params
from warpnet.backends.cuda.settings import Target
from warpnet.core import ops
from warpnet.core.decoder_ops import CachedAttention, Project, Recall, Sample
from warpnet.core.operands import Norm, Quantized
from warpnet.core.paging import PAGE_TOKENS, Histories
from warpnet.core.tensor import Tensor

_SAMPLE_GROUP = 128  # logits that share a peak; see csrc/decode/tokens.cu


def _present(*tensors: Tensor | None) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor is not None]


def _norm_params(norm: Norm) -> dict[str, Any]:
    return {"norm": enums.NORMS.index(norm.kind), "eps": float(norm.eps), "gain": norm.weight, "shift": norm.bias}


def _paging_params(histories: Histories) -> dict[str, Any]:
    params = {"table": histories.sequences.table, "count": histories.sequences.count, "decoding": histories.decoding}
    return {**params, "histories": histories.rows, "pages": histories.pages}


class DecoderLowering(Lowering):
    """A `Lowering` of every op on unquantised weights."""

    def __init__(self, target: Target, *, in_graph: bool) -> None:
        super().__init__(target, in_graph=in_graph)
        self._written: set[object] = set()  # the memory of each result so far, and each layer of a cache
        self._counters: Tensor | None = None

    def add(self, op: ops.Op, out: Tensor) -> None:
        if not out.size:
            return
        if isinstance(op, Project):
            self._project(op, out)
        elif isinstance(op, CachedAttention):
            self._cached_attention(op, out)
        elif isinstance(op, Recall):
            params = {"ids": op.ids, "out": out, "tokens": op.cache.tokens, "latest": op.cache.latest, "rows": out.size}
            self.launches.append(Launch("recall", params | _paging_params(op.histories)))
        elif isinstance(op, Sample):
            self._sample(op, out)
        elif isinstance(op, ops.Embed) and out.dtype != op.lookups[0][0].dtype:
            tables, ids = zip(*op.lookups, strict=True)
            sizes = {"rows": ids[0].size, "width": out.shape[-1], "early": self._overlap(True)["early"]}
            self._emit("stream_embed", tables[0].dtype, sources=tables, ids=ids, out=out, **sizes)
        else:
            super().add(op, out)
        self._written.add(out._memory)

    def _overlap(self, constants: bool) -> dict[str, bool]:
        """`OverlapParams` of the next launch; csrc/decode/overlap.cuh says why the first is never early."""
        dependent = self._in_graph and self._target.dependent_launch
        return {"constants": constants, "early": dependent and bool(self.launches), "rehearse": dependent}

    def _are_settled(self, tensors: Iterable[Tensor]) -> bool:
        return not any(tensor._memory in self._written for tensor in tensors)

    def _project(self, op: Project, out: Tensor) -> None:
        assert isinstance(op.weight, Tensor)
        (m, n), (rows, k) = out.shape, op.weight.shape
        weight, vectors = op.weight, op.norm.vectors if op.norm else []
        usable = weight.dtype != "float32" and is_aligned(weight)
        plan = None
        if op.norm and usable and all(map(is_aligned, (op.x, *vectors))):
            plan = choose_project(Projection(m, n, k, op.gated, normed=True), self._target)
        if op.norm and not plan:
            op = replace(op, x=self._normalised(op.x, op.norm, weight.dtype), norm=None)
        if not plan and usable and is_aligned(op.x):
            plan = choose_project(Projection(m, n, k, op.gated), self._target)
        if plan:
            return self._emit_projection(op, out, plan, _present(weight, op.bias, *vectors))
        x, weight = self._operand(op.x, 1, m, k), self._operand(weight, 1, rows, k)
        self._gemm(ops.Linear(x, weight, op.bias, op.activation, op.residual, op.gated), out)

    def _emit_projection(self, op: Project, out: Tensor, plan: ProjectPlan, read_early: Iterable[Tensor]) -> None:
        """`read_early` is what the kernel reads before it waits for the previous one."""
        weight = op.weight.data if isinstance(op.weight, Quantized) else op.weight
        params: dict[str, Any] = plan._asdict() | self._overlap(all(map(is_constant, read_early)))
        params.update(x=op.x, weight=weight, bias=op.bias, residual=op.residual, out=out)
        params.update(m=out.shape[0], n=out.shape[1], k=op.weight.shape[1], gated=op.gated, wide=out.dtype == "float32")
        params.update(_norm_params(op.norm) if op.norm else {}, activation=enums.ACTIVATIONS.index(op.activation))
        self._emit(params.pop("kernel"), op.weight.dtype, bulk=self._target.hopper, evict_first=True, **params)

    def _normalised(self, x: Tensor, norm: Norm, dtype: str) -> Tensor:
        """The norm of the float32 `x`, rounded to `dtype`."""
        (rows, width), vectors = x.shape, norm.vectors
        plan = choose_norm(width, self._target)
        if plan and dtype != "float32" and all(map(is_aligned, (x, *vectors))):
            out, params = scratch(x, x.shape, dtype), self._overlap(all(map(is_constant, vectors))) | _norm_params(norm)
            self._emit(plan.kernel, dtype, x=x, out=out, m=rows, k=width, row_threads=plan.threads, **params)
            return out
        gain, shift = (vector and self._converted(vector, "float32") for vector in (norm.weight, norm.bias))
        self.add(ops.Normalize(x, Norm(norm.kind, norm.eps, gain, shift)), out := scratch(x, x.shape))
        return self._converted(out, dtype)

    def _converted(self, tensor: Tensor, dtype: str) -> Tensor:
        if tensor.dtype == dtype:
            return tensor
        self.add(ops.Map(tensor, dtype=dtype), out := scratch(tensor, tensor.shape, dtype))
        return out

    def _cached_attention(self, op: CachedAttention, out: Tensor) -> None:
        heads, histories, stored = op.heads, op.histories, op.cache.keys_values
        page_rows, width = stored.shape[1] * 2 * PAGE_TOKENS, heads.widths[1]
        keys = shifted(stored, op.layer * 2 * PAGE_TOKENS * width)
        most_keys = histories.pages.size * PAGE_TOKENS
        window = int(op.window) if op.window and op.window < most_keys else 0
        paging = _paging_params(histories) | {"page_rows": page_rows}
        step: dict[str, Any] = rotary_params(op.qkv, heads, op.rotation) | paging | {"cache": keys}

        vectors = [op.qkv, keys, *_present(step["angles"], *(gain or None for gain in step["gains"]))]
        whole = heads.size % 8 == 0 and step["rotated"] % 16 == 0 and all(map(is_aligned, vectors))
        if histories.decoding and whole and out.dtype != "float32":
            self._decode(op, out, step, window)
        else:
            queries, count = scratch(out, out.shape), histories.sequences.count
            self._emit("rotary", out.dtype, out=queries, **step)
            # The copy engine's coordinates are 32-bit, and the one kernel that takes any alignment takes any size.
            aligned = heads.size % 8 == 0 and is_aligned(keys) and stored.size // width < 1 << 31
            typical = ceil_div(out.shape[0], count)
            sizes = (count, typical, max(typical, most_keys // (2 * count)), heads.count, heads.size)
            problem = Attend(*sizes, out.dtype, True, window, op.score_scale < 1e-30, aligned, paged=True)
            params = {"q": queries, "k": keys, "v": shifted(keys, PAGE_TOKENS * width), "scale": op.score_scale}
            self._attend(problem, heads, out, q_pitch=out.shape[1], kv_pitch=width, **params, **paging)
        self._written.add((stored._memory, op.layer))

    def _decode(self, op: CachedAttention, out: Tensor, step: dict[str, Any], window: int) -> None:
        problem = Decode(out.shape[0], op.histories.pages.size, op.heads, window)
        plan = choose_decode(problem, self._target)
        params: dict[str, Any] = {"warps": plan.warps, "splits": plan.splits, "least_slices": plan.least_slices}
        if plan.splits > 1:
            if self._counters is None or self._counters.size < problem.blocks:
                self._counters = scratch(out, (problem.blocks,), "int32")
                self.launches.append(Launch("clear", {"out": self._counters, "count": problem.blocks}))
            partials = scratch(out, (problem.blocks, plan.splits, GROUP, plan.size + 4), "float32")
            params.update(counters=self._counters, partials=partials)
        fresh_places = (op.cache.keys_values._memory, op.layer) in self._written
        params.update(self._overlap(not fresh_places and self._are_settled(t for t in op.inputs() if t is not op.qkv)))
        params["rehearse"] &= problem.blocks * plan.splits <= 2 * self._target.multiprocessors  # later waves start warm
        self._emit(plan.kernel, out.dtype, out=out, scale=op.score_scale, window=window, **step, **params)

    def _sample(self, op: Sample, out: Tensor) -> None:
        rows, vocab = op.logits.shape
        params = _paging_params(op.histories) | {"rows": rows, "vocab": vocab}
        params.update(penalised=scratch(op.logits, (rows, vocab)))
        params.update(peaks=scratch(out, (rows, ceil_div(vocab, _SAMPLE_GROUP), 2)))
        for kernel, own in (
            ("sample_scan", {"logits": op.logits, "tokens": op.cache.tokens}),
            ("sample_pick", {"out": out, "latest": op.cache.latest}),
        ):
            self.launches.append(Launch(kernel, params | own | self._overlap(self._are_settled([op.histories.rows]))))
