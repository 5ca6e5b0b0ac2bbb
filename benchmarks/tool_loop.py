"""A trained model thinks, calls a tool and uses its result, by coreml-serve and OpenAI's client.

llm-coreml build --checkpoint HuggingFaceTB/SmolLM3-3B --context 1024 --out BUNDLE
python -m benchmarks.tool_loop BUNDLE
"""

import json
import sys
from typing import Any

from openai import OpenAI

from benchmarks.suites.serving import start_server

_CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
_TOOL = {"name": "get_weather", "description": "The weather in a city now.", "parameters": _CITY}


def main(bundle: str) -> None:
    client: Any = OpenAI(base_url=f"http://127.0.0.1:{start_server(bundle)}/v1", api_key="unused")
    messages: list[Any] = [{"role": "user", "content": "What is the weather in Lisbon now?"}]

    def ask() -> Any:
        tools = [{"type": "function", "function": _TOOL}]
        answer = client.chat.completions.create(
            model="m", messages=messages, tools=tools, temperature=0, timeout=1800
        )
        print(answer.model_dump_json(include={"choices", "usage"}, exclude_none=True, indent=2))
        return answer.choices[0].message

    first = ask()
    if not getattr(first, "reasoning", None) or not first.tool_calls:
        sys.exit("The model did not think and then call the tool.")
    call = first.tool_calls[0]
    if "Lisbon" not in json.loads(call.function.arguments)["city"]:
        sys.exit("The model asked about another city.")
    result = json.dumps({"celsius": 17, "sky": "light rain"})
    messages += [first, {"role": "tool", "tool_call_id": call.id, "content": result}]
    if "17" not in (answer := ask().content or ""):
        sys.exit("The answer does not use the tool's result.")
    if "think>" in answer:
        sys.exit("The answer holds the tags of a thought.")


if __name__ == "__main__":
    main(*sys.argv[1:])
