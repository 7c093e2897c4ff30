"""Evals as people write them, on real SDKs and frameworks, with no `Chat` and no `step`.

Each program defines `ask(question)`. A `Trial` runs one against a stand-in, edits it, and runs it
again. The libraries take long to import, so every start is a fork of one process that has them.
"""

import json
import os
import shutil
import tempfile
import textwrap
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from tests.rigs.preloaded import Preloaded
from tests.rigs.processes import Script, finish

# Keeps every library from reporting, tracing or fetching anything.
QUIET = {
    **dict.fromkeys(["OPENAI_API_KEY", "ANTHROPIC_API_KEY", "GEMINI_API_KEY"], "made-up-key"),
    **dict.fromkeys(["GROQ_API_KEY", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"], "made-up-key"),
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    **dict.fromkeys(["AWS_EC2_METADATA_DISABLED", "OTEL_SDK_DISABLED"], "true"),
    **dict.fromkeys(["OPENAI_AGENTS_DISABLE_TRACING", "DO_NOT_TRACK", "HF_HUB_OFFLINE"], "1"),
    "LANGSMITH_TRACING": "false",
}
LIBRARIES = """
    openai openai.resources anthropic anthropic.resources requests litellm langchain_openai
    langchain_anthropic langgraph.prebuilt pydantic_ai pydantic_ai.models.openai
    pydantic_ai.models.google google.genai ollama boto3 aiobotocore.session groq dspy agents
    genai_prices.data
""".split()
BEGINNING = """
import argparse, json, os, sys, evalckpt
def only_loopback(event, details):
    if event == "socket.getaddrinfo" and details[0] not in ("127.0.0.1", b"127.0.0.1"):
        raise OSError("This program may reach only its stand-in.")
sys.addaudithook(only_loopback)
parser = argparse.ArgumentParser()
parser.add_argument("--model", default="gpt-4o")
parser.add_argument("--on-change", default="refuse")
args, URL = parser.parse_args(), os.environ["ANTHROPIC_BASE_URL"]
"""
ENDING = """
ASYNC def task(example):
    print("the task was called")
    return (AWAIT ask(example["question"])).strip()
try:
    examples = [{"id": n, "question": f"q{n}?"} for n in range(4)]
    prices = {"open-gpt-4o": {"input": 1, "output": 2}}
    run = evalckpt.evaluate("run", examples, task, key="id", on_change=args.on_change, prices=prices)
except evalckpt.ConfigMismatch as error:
    said = {"refused": str(error)}
else:
    assert not run.counts.failed, run[0].error
    turns = [json.dumps(step.messages, default=str) for step in run[1].steps]
    said = {"outputs": [r.output for r in run.values()], "usage": run.usage, "turns": turns}
print(json.dumps(said), flush=True)
os._exit(0)  # Tearing all these libraries down takes longer than the run.
"""


@contextmanager
def preloaded_libraries(folder):
    """`folder` takes whatever the libraries would put in the home folder."""
    quiet = mock.patch.dict(os.environ, QUIET, DSPY_CACHEDIR=str(folder))
    with quiet, Preloaded(*LIBRARIES) as preloaded:
        yield preloaded


def source_of(program):
    is_async = "async def ask" in program
    ending = ENDING.replace("ASYNC ", "async " * is_async).replace("AWAIT ", "await " * is_async)
    return BEGINNING + textwrap.dedent(program) + ending


class Trial:
    """One program, which has been run once. Each later start is made in a copy of its folder."""

    def __init__(self, program, root, server, preloaded):
        self.root, self.server, self.source = root, server, source_of(program)
        self._preloaded = preloaded
        (root / "first").mkdir()
        self.first = self.start(root / "first", self.source)

    def again(self, edit=("", ""), *flags):
        """Start it with one text replaced by another."""
        assert edit[0] in self.source
        folder = Path(tempfile.mkdtemp(dir=self.root)) / "copy"
        shutil.copytree(self.root / "first", folder)
        return self.start(folder, self.source.replace(*edit, 1), *flags)

    def start(self, folder, source, *flags):
        """Return what the program says, how many requests it made, and whether its task ran."""
        (folder / "main.py").write_text(source, encoding="utf-8")
        url, before = self.server.url, len(self.server.requests)
        addresses = dict.fromkeys(["OPENAI_BASE_URL", "OPENAI_API_BASE"], f"{url}/v1")
        with mock.patch.dict(os.environ, addresses, ANTHROPIC_BASE_URL=url):
            done = finish(self._preloaded.start(Script(folder), *flags))
        return json.loads(done.stdout.splitlines()[-1]) | {
            "paid": len(self.server.requests) - before,
            "called": "was called" in done.stdout,
            "stderr": done.stderr,
        }


PROGRAMS = {
    "openai": """
        import openai
        client = openai.OpenAI(max_retries=1)
        def ask(question):
            turns = [{"role": "system", "content": "Be careful."}, {"role": "user", "content": question}]
            reply = client.chat.completions.create(model=args.model, messages=turns, temperature=0.25)
            return reply.choices[0].message.content
    """,
    "openai, streamed": """
        import openai
        client = openai.OpenAI(max_retries=1)
        def ask(question):
            chunks = client.chat.completions.create(
                model=args.model, messages=[{"role": "user", "content": "Be careful. " + question}],
                temperature=0.25, stream=True, stream_options={"include_usage": True})
            return "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)
    """,
    "anthropic, async": """
        import anthropic
        client = anthropic.AsyncAnthropic(max_retries=1)
        async def ask(question):
            reply = await client.messages.create(
                model=args.model.replace("gpt-4o", "claude-haiku-4-5"), max_tokens=99, system="Be careful.",
                messages=[{"role": "user", "content": question}], extra_body={"temperature": 0.25})
            return reply.content[0].text
    """,
    "requests, voting on its own threads": """
        import concurrent.futures, requests
        def once(question):
            body = {"model": args.model, "temperature": 0.25, "messages": [{"role": "user", "content": "Be careful. " + question}]}
            return requests.post(URL + "/v1/chat/completions", json=body).json()["choices"][0]["message"]["content"]
        def ask(question):
            with concurrent.futures.ThreadPoolExecutor(3) as pool:
                return " ".join(sorted(pool.map(once, [question] * 3)))
    """,
    "litellm": """
        import functools, litellm
        complete = functools.partial(litellm.completion, args.model, temperature=0.25, max_retries=1)
        def ask(question):
            return complete([{"role": "user", "content": "Be careful. " + question}]).choices[0].message.content
    """,
    "a LangChain chain": """
        from langchain_core.prompts import ChatPromptTemplate
        from langchain_openai import ChatOpenAI
        prompt = ChatPromptTemplate.from_messages([("system", "Be careful."), ("user", "{question}")])
        chain = prompt | ChatOpenAI(model=args.model, temperature=0.25, max_retries=1)
        def ask(question):
            return chain.invoke({"question": question}).content
    """,
    "a LangGraph agent": '''
        from langchain_core.tools import tool
        from langchain_openai import ChatOpenAI
        from langgraph.prebuilt import create_react_agent
        @tool
        def search(query: str) -> str:
            """Search the web."""
            return "page one"
        agent = create_react_agent(ChatOpenAI(model=args.model, temperature=0.25, max_retries=1), [search], prompt="Be careful.")
        def ask(question):
            return agent.invoke({"messages": [("user", question)]})["messages"][-1].content
    ''',
    "a pydantic-ai agent": '''
        from pydantic_ai import Agent
        from pydantic_ai.models.openai import OpenAIChatModel
        agent = Agent(OpenAIChatModel(args.model), instructions="Be careful.", model_settings={"temperature": 0.25})
        @agent.tool_plain
        def search(query: str) -> str:
            """Search the web."""
            return "page one"
        async def ask(question):
            return (await agent.run(question)).output
    ''',
    "Responses, streamed": """
        import openai
        client = openai.AsyncOpenAI(max_retries=1)
        async def ask(question):
            async with client.responses.stream(model=args.model, instructions="Be careful.", input=question, temperature=0.25) as stream:
                return (await stream.get_final_response()).output_text
    """,
    "embeddings": """
        import openai
        client = openai.OpenAI(max_retries=1)
        def ask(question):
            reply = client.embeddings.create(model="open-" + args.model, input="Be careful. " + question)
            return f"vector {reply.data[0].embedding}"
    """,
    "anthropic's stream helper": """
        import anthropic
        client = anthropic.Anthropic(max_retries=1)
        def ask(question):
            with client.messages.stream(model=args.model.replace("gpt-4o", "claude-haiku-4-5"), max_tokens=99, system="Be careful.",
                                        messages=[{"role": "user", "content": question}]) as stream:
                return "".join(stream.text_stream) + stream.get_final_message().stop_reason
    """,
    "google-genai": """
        from google import genai
        client = genai.Client(http_options={"base_url": URL})
        def ask(question):
            config = {"system_instruction": "Be careful.", "temperature": 0.25}
            return client.models.generate_content(model=args.model.replace("gpt-4o", "gemini-2.5-flash"), contents=question, config=config).text
    """,
    "google-genai, async and streamed": """
        from google import genai
        client = genai.Client(http_options={"base_url": URL})
        async def ask(question):
            chunks = await client.aio.models.generate_content_stream(
                model=args.model.replace("gpt-4o", "gemini-2.5-flash"), contents="Be careful. " + question, config={"temperature": 0.25})
            return "".join([chunk.text async for chunk in chunks])
    """,
    "ollama, streamed": """
        import ollama
        client = ollama.Client(URL)
        def ask(question):
            chunks = client.chat("open-" + args.model, [{"role": "user", "content": "Be careful. " + question}], stream=True, options={"temperature": 0.25})
            return "".join(chunk.message.content for chunk in chunks)
    """,
    "groq, streamed": """
        import groq
        client = groq.Groq(base_url=URL, max_retries=1)
        def ask(question):
            chunks = client.chat.completions.create(
                model="open-" + args.model, messages=[{"role": "user", "content": "Be careful. " + question}], temperature=0.25, stream=True)
            return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    """,
    "boto3, in four ways": """
        import boto3
        client = boto3.client("bedrock-runtime", "us-east-1", endpoint_url=URL)
        def ask(question):
            model, text = "open-" + args.model, "Be careful. " + question
            turn = {"modelId": model, "messages": [{"role": "user", "content": [{"text": text}]}], "inferenceConfig": {"temperature": 0.25}}
            body = json.dumps({"anthropic_version": "bedrock-2023-05-31", "messages": [{"role": "user", "content": text}]})
            return repr([
                client.converse(**turn)["output"],
                list(client.converse_stream(**turn)["stream"]),
                json.load(client.invoke_model(modelId=model, body=body)["body"]),
                [json.loads(event["chunk"]["bytes"]) for event in client.invoke_model_with_response_stream(modelId=model, body=body)["body"]],
            ])
    """,
    "aiobotocore, whole and streamed": """
        import aiobotocore.session
        session = aiobotocore.session.get_session()
        async def ask(question):
            turn = {"modelId": "open-" + args.model, "messages": [{"role": "user", "content": [{"text": "Be careful. " + question}]}]}
            async with session.create_client("bedrock-runtime", "us-east-1", endpoint_url=URL) as client:
                whole, streamed = await client.converse(**turn), await client.converse_stream(**turn)
                return repr([whole["output"], [event async for event in streamed["stream"]]])
    """,
    "litellm, async and streamed": """
        import litellm
        async def ask(question):
            chunks = await litellm.acompletion("anthropic/" + args.model.replace("gpt-4o", "claude-haiku-4-5"),
                                               [{"role": "user", "content": "Be careful. " + question}], api_base=URL, stream=True)
            return "".join([chunk.choices[0].delta.content or "" async for chunk in chunks])
    """,
    "litellm's batch_completion": """
        import litellm
        def ask(question):
            turns = [[{"role": "user", "content": f"Be careful. {question} {n}"}] for n in range(2)]
            return " ".join(reply.choices[0].message.content for reply in litellm.batch_completion(args.model, turns, temperature=0.25))
    """,
    "litellm's tools on Gemini": """
        import litellm
        tools = [{"type": "function", "function": {"name": "search", "description": "Search the web."}}]
        def ask(question):
            turns, model = [{"role": "user", "content": "Be careful. " + question}], "gemini/" + args.model.replace("gpt-4o", "gemini-3-flash-preview")
            while (message := litellm.completion(model, turns, tools=tools, api_base=URL).choices[0].message).tool_calls:
                turns += [message, {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "page one"}]
            return message.content
    """,
    "langchain-anthropic, streamed": """
        from langchain_anthropic import ChatAnthropic
        model = ChatAnthropic(model=args.model.replace("gpt-4o", "claude-haiku-4-5"), base_url=URL, max_retries=1)
        async def ask(question):
            return "".join([chunk.text async for chunk in model.astream("Be careful. " + question)])
    """,
    "a pydantic-ai agent on Gemini": '''
        from pydantic_ai import Agent
        from pydantic_ai.models.google import GoogleModel
        from pydantic_ai.providers.google import GoogleProvider
        model = GoogleModel(args.model.replace("gpt-4o", "gemini-2.5-flash"), provider=GoogleProvider(api_key="made-up-key", base_url=URL))
        agent = Agent(model, instructions="Be careful.", model_settings={"temperature": 0.25})
        @agent.tool_plain
        def search(query: str) -> str:
            """Search the web."""
            return "page one"
        async def ask(question):
            return (await agent.run(question)).output
    ''',
    "an agent of OpenAI's Agents SDK": '''
        import agents
        @agents.function_tool
        def search(query: str) -> str:
            """Search the web."""
            return "page one"
        settings = agents.ModelSettings(temperature=0.25)
        agent = agents.Agent("Solver", instructions="Be careful.", model=args.model, tools=[search], model_settings=settings)
        async def ask(question):
            return (await agents.Runner.run(agent, question)).final_output
    ''',
    "DSPy": """
        import dspy
        dspy.configure(lm=dspy.LM("openai/" + args.model, api_base=URL + "/v1", temperature=0.25, cache=False, num_retries=1))
        predict = dspy.Predict(dspy.Signature("question -> answer", "Be careful."))
        predict.demos = [dspy.Example(question="demo one", answer="yes")]
        def ask(question):
            return predict(question=question).answer
    """,
}
