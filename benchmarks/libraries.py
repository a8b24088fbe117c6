"""`libraries.py LIBRARY URL PROMPT...`: run a tool loop in the virtualenv that has LIBRARY."""

import sys
from pathlib import Path

MODEL, SYSTEM_PROMPT = "qwen3.8-27b", "You look after a naturalist's notes."


def read_file(path: str) -> str:
    """Read a text file."""
    return Path(path).read_text()


def run_langchain(url: str, prompts: list[str]) -> None:
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    read_tool = tool(read_file)
    model = ChatOpenAI(model=MODEL, base_url=url, api_key="unused").bind_tools([read_tool])
    messages = [("system", SYSTEM_PROMPT)]
    for prompt in prompts:
        messages.append(("user", prompt))
        while (response := model.invoke(messages)).tool_calls:
            messages += [response, *map(read_tool.invoke, response.tool_calls)]
        messages.append(response)
        print(response.content)


def run_pydantic_ai(url: str, prompts: list[str]) -> None:
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    model = OpenAIChatModel(MODEL, provider=OpenAIProvider(base_url=url, api_key="unused"))
    agent, history = Agent(model, instructions=SYSTEM_PROMPT, tools=[read_file]), []
    for prompt in prompts:
        result = agent.run_sync(prompt, message_history=history)
        history = result.all_messages()
        print(result.output)


if __name__ == "__main__":
    library, url, *prompts = sys.argv[1:]
    {"langchain-openai": run_langchain, "pydantic-ai": run_pydantic_ai}[library](url, prompts)
