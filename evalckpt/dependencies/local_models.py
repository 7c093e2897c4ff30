"""Says what defines a model in this process: its weights, precision, adapters and settings.

The libraries are never imported. A model's path and device are left out, and so is everything that
generating changes.
"""

import enum
import json
import os
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from evalckpt.dependencies import operational, weights
from evalckpt.dependencies.members import bases_of, class_members, inherited, is_from, items_of
from evalckpt.dependencies.members import own_attributes as attributes_of
from evalckpt.dependencies.project import is_installed, namespace_of
from evalckpt.records.encoding import digest

_MAX_DEPTH = 6
# Settings that say where an object came from, or that saving or using the object changes.
_INCIDENTAL = re.compile(
    r"_.*|.*name_or_path|.*_version|architectures|(torch_)?dtype|inference_mode|auto_mapping"
    r"|revision|runtime_config|compile_config|output_kind|output_text_buffer_length|skip_clone"
    r"|skip_reading_prefix_cache|use_cache|model_type"
)
_WRAPPERS = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module|module)\.")
_RUNNING_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
_ADAPTER_STATE = ("_active_adapter", "_disable_adapters", "merged_adapters", "scaling")
_MODE_SWITCHES = frozenset({"train", "eval"})
_HOOK_SWITCHES = frozenset({"register_forward_hook", "register_forward_pre_hook"})
_ADAPTER_SWITCHES = frozenset(
    "set_adapter set_adapters enable_adapters disable_adapters enable_adapter_layers "
    "disable_adapter_layers".split()
)
SWITCHES = _MODE_SWITCHES | _HOOK_SWITCHES | _ADAPTER_SWITCHES  # methods that change a model
_TOKENIZER_SETTINGS = (
    "chat_template padding_side truncation_side model_max_length clean_up_tokenization_spaces "
    "split_special_tokens"
).split()
_PIPELINE_SETTINGS = (
    "_preprocess_params _forward_params _postprocess_params generation_config prefix "
    "image_processor feature_extractor"
).split()
_VLLM_SETTINGS = (
    "dtype quantization seed tokenizer_mode hf_overrides override_generation_config"
).split()
_LLAMA_SETTINGS = "lora_scale chat_format kv_overrides last_n_tokens_size _n_ctx".split()
_LLAMA_CONTEXT = "type_k type_v rope_scaling_type rope_freq_base rope_freq_scale".split()


class Fact(NamedTuple):
    """One thing that a model's outputs depend on."""

    name: str
    value: Any  # plain data
    # The fact is compared only with one that was taken under the same condition, such as the
    # version of a library whose defaults are part of the value.
    condition: Any = None


class Model:
    """Collects the facts of one object.

    `changed` has the attributes that the task assigns and the `SWITCHES` that it calls.
    The facts that those affect are state, and are left out. `cache` keeps what is slow to work out.
    """

    def __init__(self, value: Any, changed: set[str], cache: dict[str, Any]) -> None:
        self.value = value
        self.parts: list[Any] = []  # the modules and tensors inside, which the facts cover
        self.has_read_all_weights = True
        self._own = attributes_of(value)
        self._changed = changed
        self._cache = cache

    def facts(self) -> list[Fact]:
        reader = _reader_of(type(self.value))
        # These three facts are not attributes, so assigning to such a name does not change them.
        changed = self._changed - {"weights", "values", "vocabulary"}
        return [fact for fact in reader(self) if fact.name not in changed] if reader else []

    def _cached(self, name: str, compute: Callable[[], Any]) -> Any:
        if name not in self._cache:
            self._cache[name] = compute()
        return self._cache[name]

    def _settings(self, name: str, value: Any, *libraries: str) -> Fact:
        left_out: set[str] = set()
        plain = _plain(value, self._changed, left_out)
        versions = [str(namespace_of(sys.modules.get(one)).get("__version__")) for one in libraries]
        return Fact(name, plain, [*versions, sorted(left_out)])

    def _weights(self, name: str, tensors: list[tuple[str, Any]]) -> Iterator[Fact]:
        sample = self._cached(name, lambda: weights.sample_tensors(tensors))
        self.has_read_all_weights &= not sample.unread
        # Which weights are offloaded depends on the machine.
        yield Fact(name, sample.values, sample.unread)
        if name != "running_statistics":
            yield Fact("dtype", sample.dtypes)

    def _files(self, name: str, path: Any) -> Iterator[Fact]:
        if not path:
            yield Fact(name, None)
        elif sample := self._cached(name, lambda: weights.sample_files(os.fspath(path))):
            yield Fact(name, sample)
        else:
            self.has_read_all_weights = False

    # torch and transformers

    def tensor(self) -> Iterator[Fact]:
        self._cache = {}  # One tensor is quick to sample, and an attempt may have changed it.
        return self._weights("values", [("", self.value)])

    def module(self) -> Iterator[Fact]:
        modules = list(_modules_in(self.value, "", set()))
        tensors, statistics = [], []
        for prefix, module in modules:
            for name, tensor in _tensors_of(module):
                self.parts.append(tensor)
                if name in _RUNNING_STATISTICS:  # In training mode, each call changes them.
                    statistics += [] if vars(module).get("training") else [(prefix + name, tensor)]
                elif "pooler." not in prefix:  # It is random if the checkpoint has none.
                    tensors.append((prefix + name, tensor))
        self.parts += [module for _, module in modules]
        yield from self._weights("weights", tensors)
        if statistics:
            (fact,) = self._weights("running_statistics", statistics)
            yield fact._replace(condition=[fact.condition, [name for name, _ in statistics]])
        pretrained = [
            (p, m) for p, m in modules if _has_transformers_base(type(m), "PreTrainedModel")
        ]
        if pretrained:
            for name in ("config", "generation_config"):
                settings = [vars(module).get(name) for _, module in pretrained]
                yield self._settings(name, settings, "transformers")
            kinds = [getattr(vars(m).get("config"), "model_type", "") for _, m in pretrained]
            yield self._settings("model_type", kinds, "transformers")
        else:
            yield self._settings("layers", [_layer(*pair) for pair in modules], "torch")
        yield from self._adapters([vars(module) for _, module in modules])
        yield from self._changes_in_memory(modules)

    def _changes_in_memory(self, modules: list[tuple[str, Any]]) -> Iterator[Fact]:
        """Yield what a script can change after loading: the mode, hooks and layers' constants."""
        if self._changed.isdisjoint(_MODE_SWITCHES):
            training = [p for p, m in modules if vars(m).get("training") and _depends_on_mode(m)]
            yield Fact("training", training)
        if self._changed.isdisjoint(_HOOK_SWITCHES):
            yield Fact("hooks", [[p, hooks] for p, m in modules if (hooks := _own_hooks(m))])
        constants = {p: _floats_of(m) for p, m in modules if _is_from_library(type(m))}
        constants = {prefix: floats for prefix, floats in constants.items() if floats}
        yield self._settings("constants", constants, "torch", "transformers", "peft")

    def _adapters(self, modules: list[dict[str, Any]]) -> Iterator[Fact]:
        if configs := [own["peft_config"] for own in modules if "peft_config" in own]:
            yield self._settings("peft_config", configs, "peft")
        layers = [own for own in modules if "_disable_adapters" in own]
        if configs and self._changed.isdisjoint(_ADAPTER_SWITCHES):
            states = [[own.get(name) for name in _ADAPTER_STATE] for own in layers]
            active = [own["active_adapter"] for own in modules if "active_adapter" in own]
            yield self._settings("active_adapter", [active, states], "peft")

    def tokenizer(self) -> Iterator[Fact]:
        vocabulary, rules = self._cached("vocabulary", self._vocabulary)
        yield Fact("vocabulary", vocabulary)
        if self._changed.isdisjoint(("add_bos_token", "add_eos_token")):
            yield self._settings("rules", rules, "transformers")
        for name in _TOKENIZER_SETTINGS:
            yield Fact(name, _plain(self._own.get(name), set(), set()))
        special = self._own.get("_special_tokens_map") or self._own
        for name in ("bos_token", "eos_token", "pad_token", "unk_token"):
            if f"{name}_id" not in self._changed:
                yield Fact(name, str(special.get(name) or special.get(f"_{name}")))

    def _vocabulary(self) -> tuple[str, str]:
        """Hash the tokens, and the rules by which a text is split into them."""
        bases = tuple(filter(_is_from_library, bases_of(type(self.value))))
        tokens = digest(sorted(inherited(bases, "get_vocab")(self.value).items()))
        backend: Any = self._own.get("_tokenizer")
        if not is_from(type(backend), "tokenizers", "Tokenizer"):
            return tokens, ""
        # Each call sets the padding and the truncation anew.
        rules = json.loads(backend.to_str()) | {"padding": None, "truncation": None}
        return tokens, digest(json.dumps(rules, sort_keys=True))

    def pipeline(self) -> Iterator[Fact]:
        """Yield only the settings, since the search finds a pipeline's model and tokenizer."""
        for name in _PIPELINE_SETTINGS:
            yield self._settings(name.lstrip("_"), self._own.get(name), "transformers")

    def config(self) -> Iterator[Fact]:
        yield self._settings("settings", self.value, "transformers")

    # vLLM and llama.cpp, which keep their weights where Python cannot read them

    def vllm(self) -> Iterator[Fact]:
        engine = attributes_of(self._own.get("llm_engine"))
        config = attributes_of(engine["model_config"])
        for name, path in ("weights", config["model"]), ("tokenizer", config.get("tokenizer")):
            if path and not os.path.exists(path):  # a name on a model hub
                commit = attributes_of(config.get("hf_config")).get("_commit_hash")
                yield Fact(name, [path, commit or config.get("revision")])
            else:
                yield from self._files(name, path)
        for name in _VLLM_SETTINGS:
            yield self._settings(name, config.get(name), "vllm")
        if config.get("original_max_model_len") != -1:  # which means as long as the device allows
            yield self._settings("max_model_len", config.get("max_model_len"), "vllm")
        source = str(config.get("generation_config"))
        files = weights.sample_files(source) if os.path.isdir(source) else source
        yield self._settings("generation_config", files, "vllm")
        cache = attributes_of(attributes_of(engine.get("vllm_config")).get("cache_config"))
        yield self._settings("kv_cache_dtype", cache.get("cache_dtype"), "vllm")

    def sampling_params(self) -> Iterator[Fact]:
        for name, value in self._own.items():
            if not _INCIDENTAL.fullmatch(name):
                yield self._settings(name, value, "vllm")

    def lora_request(self) -> Iterator[Fact]:
        return self._files("weights", self._own.get("lora_path"))

    def llama(self) -> Iterator[Fact]:
        """The seed is left out, since each completion replaces it."""
        yield from self._files("weights", self._own["model_path"])
        yield from self._files("adapter", self._own.get("lora_path"))
        for name in _LLAMA_SETTINGS:
            yield self._settings(name.lstrip("_"), self._own.get(name), "llama_cpp")
        for name in _LLAMA_CONTEXT:
            value = getattr(self._own.get("context_params"), name, None)
            yield self._settings(name, value, "llama_cpp")


_Reader = Callable[[Model], Iterator[Fact]]
# By the package and the name of a class.
_MODELS: dict[tuple[str, str], _Reader] = {
    ("torch", "Module"): Model.module,
    ("transformers", "PreTrainedTokenizerBase"): Model.tokenizer,
    ("transformers", "Pipeline"): Model.pipeline,
    ("vllm", "LLM"): Model.vllm,
    ("llama_cpp", "Llama"): Model.llama,
}
# A library's object may keep values of these classes from past calls. So they count only if the
# project's code reaches them directly, and a search does not look for them.
_VALUES: dict[tuple[str, str], _Reader] = {
    ("torch", "Tensor"): Model.tensor,
    ("transformers", "GenerationConfig"): Model.config,
    ("transformers", "PretrainedConfig"): Model.config,
    ("transformers", "PreTrainedConfig"): Model.config,
    ("vllm", "SamplingParams"): Model.sampling_params,
    ("vllm", "LoRARequest"): Model.lora_request,
}
_READERS = _MODELS | _VALUES


def class_names(kind: type) -> list[tuple[str, str]]:
    """Return the package and the name of a class and of each of its bases."""
    return [
        (str(class_members(base).get("__module__")).partition(".")[0], base.__name__)
        for base in bases_of(kind)
    ]


def _reader_of(kind: type) -> _Reader | None:
    return next((_READERS[name] for name in class_names(kind) if name in _READERS), None)


def is_known(kind: type) -> bool:
    """Whether `Model` can say what defines an object of this class."""
    return _reader_of(kind) is not None


def is_model(kind: type) -> bool:
    """Whether an object of this class counts even when it is inside a library's object."""
    return any(name in _MODELS for name in class_names(kind))


def _has_transformers_base(kind: type, name: str) -> bool:
    return ("transformers", name) in class_names(kind)


def _is_from_library(code: Any) -> bool:
    """Whether a class, a function or a callable object is defined by an installed library."""
    module = sys.modules.get(str(getattr(code, "__module__", "")))
    return is_installed(str(namespace_of(module).get("__file__")))


def _modules_in(module: Any, prefix: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    if module is not None and id(module) not in seen:
        seen.add(id(module))
        yield _WRAPPERS.sub("", prefix), module
        for name, inner in list(vars(module).get("_modules", {}).items()):
            yield from _modules_in(inner, f"{prefix}{name}.", seen)


def _tensors_of(module: Any) -> list[tuple[str, Any]]:
    """Return a module's own tensors that a checkpoint would hold."""
    own = vars(module)
    tensors = [*own.get("_parameters", {}).items(), *own.get("_buffers", {}).items()]
    if ("torch", "LinearPackedParams") in class_names(type(module)):  # torch's own quantisation
        tensors += zip(("weight", "bias"), module._weight_bias(), strict=True)
    caches = own.get("_non_persistent_buffers_set", ())
    return [(name, one) for name, one in tensors if one is not None and name not in caches]


def _floats_of(module: Any) -> dict[str, float]:
    return {n: one for n, one in vars(module).items() if type(one) is float and n[0] != "_"}


def _depends_on_mode(module: Any) -> bool:
    """Whether training mode changes what a layer returns, through dropout or batch statistics."""
    is_dropout = "Dropout" in type(module).__name__
    rates = (one for n, one in _floats_of(module).items() if is_dropout or "drop" in n)
    return any(rates) or bool(vars(module).get("track_running_stats"))


def _own_hooks(module: Any) -> list[int]:
    """Count a layer's pre-hooks and hooks that are not a library's. Returns [] for none."""
    counts = []
    for name in "_forward_pre_hooks", "_forward_hooks":
        hooks = [getattr(hook, "func", hook) for hook in vars(module).get(name, {}).values()]
        counts.append(sum(not _is_from_library(hook) for hook in hooks))
    return counts if any(counts) else []


def _layer(prefix: str, module: Any) -> Any:
    """Describe a layer of torch's own, such as an activation, by its class and its constants."""
    kind = type(module)
    if not kind.__module__.startswith("torch.nn.modules."):
        return None
    names = inherited(bases_of(kind), "__constants__")
    constants = [vars(module).get(name) for name in names] if type(names) is list else []
    return [prefix, kind.__name__, constants]


def _plain(value: Any, changed: set[str], left_out: set[str], depth: int = 0) -> Any:
    """Convert settings to plain data. Those in `changed` are skipped, and put in `left_out`."""
    kind = type(value)

    def inner(member: Any) -> Any:
        return _plain(member, changed, left_out, depth + 1)

    if value is None or kind in (str, int, float, bool):
        return value
    if issubclass(kind, enum.Enum):
        return attributes_of(value)["_name_"]
    if is_from(kind, "torch", "dtype"):
        return str(value)
    if depth > _MAX_DEPTH or (
        callable(value) and not _has_transformers_base(kind, "PushToHubMixin")
    ):
        return kind.__name__
    if kind in (list, tuple):
        return [plain for plain in map(inner, value) if plain is not None]
    if kind in (set, frozenset):
        return sorted(map(inner, value), key=repr)
    settings = {}
    for key, member in list(items_of(value if issubclass(kind, dict) else attributes_of(value))):
        name = str(key) if type(key) in (str, int) else type(key).__name__
        is_incidental = not issubclass(kind, dict) and _INCIDENTAL.fullmatch(name)
        if name in changed:
            left_out.add(name)
        elif not (is_incidental or operational.why_operational(name, member)):
            settings[name] = inner(member)
    return settings
