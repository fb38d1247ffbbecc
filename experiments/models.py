"""A study's target and drafts on its mesh: loaded when first needed, or only declared."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from experiments.plan import NGRAM_ORDERS
from specjax import Engine, ModelDrafter
from specjax.checkpoints import load_models, open_checkpoint
from specjax.checkpoints.checkpoint import check_dtype, declare_model
from specjax.core.lossy import Simulated
from specjax.drafters import fit_ngram
from specjax.engine.loading import verifier_named
from specjax.engine.meshes import make_mesh, partitionings
from specjax.engine.programs import enable_compile_cache


class Models:
    """`ngram_texts` gives the token ids that n-gram drafts are counted from."""

    def __init__(
        self, config: ConfigDict, study: ConfigDict, ngram_texts: Callable[[], Iterable[list[int]]]
    ) -> None:
        self._config, self._study, self._ngram_texts = config, study, ngram_texts
        names = dict.fromkeys([study.target, *(draft.model for draft in study.drafts.values())])
        self.checkpoints = {name: self._open(name) for name in names if name not in NGRAM_ORDERS}
        opened = list(self.checkpoints.values())
        check_dtype(config.dtype, opened)
        mesh = make_mesh(config.mesh or None, self._devices())
        layouts = partitionings(
            mesh, [c.config for c in opened], config.dtype, config.draft_sharding
        )
        self._layouts = dict(zip(self.checkpoints, layouts, strict=True))
        self._loaded: dict[str, Any] = {}

    @functools.cached_property
    def plain(self) -> Engine:
        """Without a tokenizer, which the task may choose."""
        alpha = self._study.simulated_alpha
        return Engine(
            self.model(self._study.target),
            end_tokens=self.checkpoints[self._study.target].end_tokens,
            verifier=Simulated(alpha) if alpha else verifier_named(self._config.verifier),
            batch_size=self._config.scoring_batch_size,
        )

    def drafter(self, label: str, k: int) -> ModelDrafter:
        draft = self._study.drafts[label]
        model = self.model(draft.model)
        model = model.first_layers(draft.layers) if draft.layers else model
        return ModelDrafter(model, k, self.plain.target.vocab_size)

    def parameters(self, label: str) -> int:
        model: Any = self.drafter(label, 1).model
        # A model cut in depth may still hold the whole stack of layers.
        own = model.config.build(jnp.float32) if hasattr(model, "config") else model
        return sum(leaf.size for leaf in jax.tree.leaves(own))

    def model(self, name: str) -> Any:
        if name not in self._loaded:
            self._loaded[name] = self._count(name) if name in NGRAM_ORDERS else self._load(name)
        return self._loaded[name]

    def _devices(self) -> Sequence[Any]:
        return jax.devices()

    def _open(self, name: str) -> Any:
        return open_checkpoint(name)

    def _load(self, name: str) -> Any:
        enable_compile_cache()
        config, layout = self._config, self._layouts[name]
        return load_models([self.checkpoints[name]], config.dtype, config.kernel, [layout])[0]

    def _count(self, name: str) -> Any:
        target: Any = self.plain.target
        start = target.config.start_token if target.is_encoder_decoder else None
        return fit_ngram(self._ngram_texts(), target.vocab_size, NGRAM_ORDERS[name], start)


class DeclaredModels(Models):
    """Shapes on the devices of a topology, to compile for. No weights or data are read."""

    def __init__(self, config: ConfigDict, study: ConfigDict, devices: Sequence[Any]) -> None:
        self._described = devices
        super().__init__(config, study, lambda: [[0]])

    def _devices(self) -> Sequence[Any]:
        return self._described

    def _open(self, name: str) -> Any:
        return open_checkpoint(SHAPE_OF.get(name, name))

    def _load(self, name: str) -> Any:
        return declare_model(self.checkpoints[name].config, self._config.dtype, self._layouts[name])

    def _count(self, name: str) -> Any:
        counted = super()._count(name)
        return self.plain.programs.partitioning.place(jax.eval_shape(lambda: counted))


# The presets' models by shape, so that planning needs neither a network nor a gated model's terms.
SHAPE_OF = {
    **{
        f"google/flan-t5-{size}": f"random:t5-{size}"
        for size in ("small", "base", "large", "xl", "xxl")
    },
    "meta-llama/Llama-3.1-70B": "random:llama-70b",
    "meta-llama/Llama-3.2-1B": "random:llama-1b",
}
