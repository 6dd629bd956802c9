"""OpenAI's Python client against SmolLM2. scripts/test-clients starts the server and runs this."""

import json
import unittest
from typing import Any, Literal

import openai
import pydantic

# Strict validation makes the client check every reply against its own types.
client = openai.OpenAI(max_retries=0, _strict_response_validation=True)
MODEL = client.models.list().data[0].id
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


class Weather(pydantic.BaseModel):
    """Looks up the weather."""

    city: Literal["Paris", "Zürich"]
    days: int = pydantic.Field(ge=1, le=7)


def chat(**fields: Any) -> dict[str, Any]:
    return {"model": MODEL, "messages": QUESTION, "temperature": 0, "max_completion_tokens": 100} | fields


class OpenAIClient(unittest.TestCase):
    def test_a_stream_joins_to_the_plain_reply(self) -> None:
        request = chat(max_completion_tokens=16, logprobs=True, top_logprobs=2)
        plain = client.chat.completions.create(**request)
        self.assertIn("Paris", plain.choices[0].message.content)
        *chunks, last = client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})
        choices = [chunk.choices[0] for chunk in chunks]
        self.assertEqual("".join(choice.delta.content for choice in choices), plain.choices[0].message.content)
        logprobs = [entry for choice in choices if choice.logprobs for entry in choice.logprobs.content]
        self.assertEqual(logprobs, plain.choices[0].logprobs.content)
        self.assertEqual((last.choices, last.usage.total_tokens), ([], plain.usage.total_tokens))
        self.assertGreater(last.usage.prompt_tokens_details.cached_tokens, 0)

    def test_a_list_of_prompts_is_completed_with_vllms_fields(self) -> None:
        reply = client.completions.create(
            model=MODEL,
            prompt=["The capital of France is", "1, 2, 3,"],
            n=2,
            max_tokens=3,
            logprobs=1,
            extra_body={"top_k": 1, "return_token_ids": True},
        )
        self.assertEqual([choice.index for choice in reply.choices], [0, 1, 2, 3])
        self.assertIn("Paris", reply.choices[1].text)
        self.assertIn("4", reply.choices[2].text)
        self.assertEqual(len(reply.choices[3].token_ids), 3)

    def test_an_answer_parses_into_its_schema(self) -> None:
        reply = client.chat.completions.parse(**chat(response_format=Weather))
        self.assertIsInstance(reply.choices[0].message.parsed, Weather)
        reply = client.chat.completions.create(**chat(extra_body={"structured_outputs": {"choice": ["Oslo", "Paris"]}}))
        self.assertEqual(reply.choices[0].message.content, "Paris")

    def test_a_tool_is_called_and_its_result_sent_back(self) -> None:
        request = chat(
            tools=[openai.pydantic_function_tool(Weather)], tool_choice="required", parallel_tool_calls=False
        )
        choice = client.chat.completions.create(**request).choices[0]
        (call,) = choice.message.tool_calls
        self.assertEqual((choice.finish_reason, call.function.name), ("tool_calls", "Weather"))
        with client.chat.completions.stream(**request) as stream:
            (streamed,) = stream.get_final_completion().choices[0].message.tool_calls
        self.assertEqual(streamed.function.parsed_arguments, Weather(**json.loads(call.function.arguments)))

        history = [*QUESTION, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Sunny"}]
        reply = client.chat.completions.create(**chat(messages=history, max_completion_tokens=4))
        self.assertTrue(reply.choices[0].message.content)

    def test_errors_raise_their_own_classes(self) -> None:
        with self.assertRaises(openai.BadRequestError) as caught:
            client.chat.completions.create(**chat(top_p=2))
        self.assertEqual(caught.exception.param, "top_p")
        with self.assertRaisesRegex(openai.BadRequestError, "maximum context length"):
            client.completions.create(model=MODEL, prompt="word " * 3000, stream=True)
        with self.assertRaises(openai.NotFoundError):
            client.chat.completions.create(**chat(model="other"))
        with self.assertRaises(openai.AuthenticationError):
            client.with_options(api_key="wrong").models.list()


if __name__ == "__main__":
    unittest.main(verbosity=2, warnings="ignore")
