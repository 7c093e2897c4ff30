"""A model in this process counts by its weights and settings, on real torch and transformers."""

import json
import os
import shutil
import sys
import textwrap
from unittest import mock

import pytest

from tests.rigs import needs
from tests.rigs.preloaded import Preloaded
from tests.rigs.processes import Script, finish

pytestmark = [pytest.mark.slow, pytest.mark.posix]

LIBRARIES = """
    torch peft transformers.pipelines transformers.models.llama.modeling_llama
    transformers.models.auto.tokenization_auto transformers.models.auto.modeling_auto
""".split()
CHECKPOINTS = """
import peft, tokenizers, torch, transformers
words = {word: n for n, word in enumerate("<unk> <eos> a b c d e f".split())}
backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<unk>"))
backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
tokenizer = transformers.PreTrainedTokenizerFast(
    tokenizer_object=backend, eos_token="<eos>", pad_token="<eos>",
    model_input_names=["input_ids", "attention_mask"])
config = transformers.LlamaConfig(
    vocab_size=8, hidden_size=64, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2)
for seed, name in enumerate(["one", "two"]):
    torch.manual_seed(seed)
    model = transformers.LlamaForCausalLM(config)
    model.save_pretrained(name)
    tokenizer.save_pretrained(name)
    lora = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    peft.get_peft_model(model, lora).save_pretrained(f"lora-{name}")
"""
BEGINNING = """
import json, peft, torch, transformers
from transformers import AutoModelForCausalLM, AutoTokenizer
torch.set_num_threads(1)
torch.manual_seed(0)
def parse(text):
    return text.strip()
"""
# The second run is inspected after the first has used the model, or has found nothing to do.
ENDING = """
try:
    for path in "first", "second":
        run = evalckpt.evaluate(path, ["a b", "c"], task, on_change=sys.argv[1])
        assert not run.counts.failed
    evalckpt.evaluate("first", ["a b", "c"], task)
except evalckpt.ConfigMismatch as error:
    print(json.dumps(str(error)), flush=True)
else:
    print('""', flush=True)
os._exit(0)
"""
PRETRAINED = """
path = "one"
model = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
tokenizer = AutoTokenizer.from_pretrained(path)
# more
def generate(text):
    note("call")
    tokenizer.truncation_side = "left"
    model.train()
    inputs = tokenizer([text], return_tensors="pt", padding=True, truncation=True, max_length=9)
    return tokenizer.decode(model.generate(**inputs, max_new_tokens=2)[0])
def task(text):
    return parse(evalckpt.step("generate", generate, text))
"""
PROGRAMS = {
    "pretrained": PRETRAINED,
    "adapters": PRETRAINED.replace(
        "# more",
        'model = peft.PeftModel.from_pretrained(model, "lora-one")\n'
        'model.load_adapter("lora-two", "other")\n# more',
    ),
    "pipeline": """
        pipe = transformers.pipeline("text-generation", "one", max_new_tokens=2, do_sample=False)
        def task(text):
            note("call")
            return pipe(text)[0]["generated_text"]
    """,
    "own module": """
        class Net(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.layers = torch.nn.Sequential(torch.nn.Linear(4, 900), torch.nn.ReLU())
                self.scale = torch.nn.Parameter(torch.ones(900))
            def forward(self, x):
                return self.layers(x) * self.scale
        net, INPUT = Net(), torch.full([4], 0.5)
        # more
        def task(text):
            note("call")
            net.eval()
            return net(INPUT).sum().item()
    """,
    "dropout": """
        net = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout(0.5)).eval()
        # more
        def task(text):
            note("call")
            return net(torch.ones(4)).tolist()
    """,
    "built": """
        config = transformers.LlamaConfig(
            vocab_size=8, hidden_size=64, intermediate_size=64, num_hidden_layers=1,
            num_attention_heads=2)
        model = transformers.LlamaForCausalLM(config)
        # more
        def task(text):
            note("call")
            return model.generate(torch.tensor([[2, 3]]), max_new_tokens=2).tolist()
    """,
    "odd tensors": """
        TENSORS = [
            torch.empty(9, device="meta"),
            torch.quantize_per_tensor(torch.full([9], 2.0), 0.5, 0, torch.qint8),
            (torch.eye(3) * 3).to_sparse(),
            torch.full([99, 99], 4.0).t(),
            torch.tensor(5.0).to(torch.float8_e4m3fn),
            torch.empty(0),
        ]
        layers = torch.nn.Sequential(torch.nn.Linear(4, 4))
        small = torch.ao.quantization.quantize_dynamic(layers)
        def task(text):
            note("call")
            return len(TENSORS), small(torch.ones(1, 4)).tolist()
    """,
}


class Project:
    """A program that has been run once. Each later start is made in a copy of its folder."""

    def __init__(self, preloaded, folder, program):
        self._preloaded, self._folder = preloaded, folder
        self._source = BEGINNING + textwrap.dedent(program) + ENDING
        refusal, calls, said = self._start(folder, self._source, "refuse")
        assert (refusal, calls) == ("", 4)
        assert "not followed" not in said

    def again(self, folder, old="", new="", on_change="refuse", copied=None):
        """Return the refusal, if any, and the number of calls."""
        assert old in self._source
        shutil.copytree(self._folder, folder, dirs_exist_ok=True)
        if copied:
            shutil.copytree(folder / copied[0], folder / copied[1], dirs_exist_ok=True)
        refusal, calls, self.said = self._start(folder, self._source.replace(old, new), on_change)
        return refusal, calls

    def _start(self, folder, source, on_change):
        script = Script(folder)
        script.write(source)
        before = len(script.calls)
        done = finish(self._preloaded.start(script, on_change))
        return json.loads(done.stdout.splitlines()[-1]), len(script.calls) - before, done.stderr


@pytest.fixture(scope="module")
def projects(tmp_path_factory):
    python, root = needs.torch_python(), tmp_path_factory.mktemp("models")
    with (
        mock.patch.dict(os.environ, PYTHONPATH=str(needs.ROOT), HF_HUB_OFFLINE="1"),
        mock.patch.object(sys, "executable", str(python)),
    ):
        preloaded = Preloaded(*LIBRARIES)
    with preloaded:
        (root / "saved").mkdir()
        Script(root / "saved").write(CHECKPOINTS)
        finish(preloaded.start(Script(root / "saved")))
        yield {
            name: Project(preloaded, shutil.copytree(root / "saved", root / name), program)
            for name, program in PROGRAMS.items()
        }


EDITS = [
    ("pretrained", '"one"', '"two"', "model.weights"),
    ("pretrained", "float32", "bfloat16", "model.dtype"),
    ("pretrained", "# more", "model.generation_config.top_k = 3", "model.generation_config"),
    ("pretrained", "# more", "model.config.rms_norm_eps = 0.1", "model.config"),
    ("pretrained", "# more", "tokenizer.padding_side = 'left'", "tokenizer.padding_side"),
    ("pretrained", "# more", "tokenizer.chat_template = 'Hi'", "tokenizer.chat_template"),
    ("pretrained", "# more", "tokenizer.add_tokens(['g'])", "tokenizer.vocabulary"),
    ("pretrained", "# more", "model.model.layers[0].self_attn.scaling = 0.0", "model.constants"),
    ("pretrained", "# more", "model.lm_head.register_forward_hook(lambda *_: None)", "model.hooks"),
    ("dropout", "# more", "net.train()", "net.training"),
    ("adapters", '"lora-one"', '"lora-two"', "model.weights"),
    ("adapters", "# more", "model.set_adapter('other')", "model.active_adapter"),
    ("pipeline", '"one"', '"two"', "pipe.model.weights"),
    ("pipeline", "do_sample=False", "do_sample=False, num_beams=2", "pipe."),
    ("own module", "manual_seed(0)", "manual_seed(1)", "net.weights"),
    ("own module", "ReLU", "Tanh", "net.layers"),
    ("own module", "0.5", "0.25", "INPUT.values"),
    ("odd tensors", "2.0", "1.0", "TENSORS[1].values"),
    ("odd tensors", "* 3", "* 2", "TENSORS[2].values"),
    ("odd tensors", "4.0", "1.0", "TENSORS[3].values"),
    ("odd tensors", "5.0", "1.0", "TENSORS[4].values"),
    ("odd tensors", "manual_seed(0)", "manual_seed(1)", "small.weights"),
]


@pytest.mark.parametrize(("name", "old", "new", "named"), EDITS)
def test_an_edit_to_a_model_is_refused_by_name(projects, tmp_path, name, old, new, named):
    refusal, calls = projects[name].again(tmp_path, old, new)
    assert f"task: {named}" in refusal
    assert calls == 0


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_model_resumes_whether_or_not_it_has_been_used(projects, tmp_path, name):
    assert projects[name].again(tmp_path) == ("", 0)


@pytest.mark.parametrize(
    "edit",
    [
        "model.save_pretrained('again'); model = AutoModelForCausalLM.from_pretrained('again')",
        "model.config.use_cache = False",
        "model.eval()",  # It has no dropout.
    ],
)
def test_an_edit_that_leaves_a_model_as_it_is_resumes(projects, tmp_path, edit):
    assert projects["built"].again(tmp_path, "# more", edit) == ("", 0)


def test_overwritten_weights_are_refused(projects, tmp_path):
    refusal, _ = projects["pretrained"].again(tmp_path, copied=("two", "one"))
    assert "model.weights in main.py (changed)" in refusal


@pytest.mark.parametrize("name", ["pretrained", "pipeline"])
def test_the_same_weights_at_another_path_resume_without_a_doubt(projects, tmp_path, name):
    project = projects[name]
    assert project.again(tmp_path, '"one"', '"moved"', copied=("one", "moved")) == ("", 0)
    assert "cannot see into" not in project.said


@pytest.mark.parametrize(
    ("old", "new", "calls"), [('"one"', '"two"', 4), ("strip()", "strip().upper()", 0)]
)
def test_a_step_is_inherited_only_from_the_same_model(projects, tmp_path, old, new, calls):
    assert projects["pretrained"].again(tmp_path, old, new, "update") == ("", calls)
