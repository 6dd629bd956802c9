"""lm-eval's `local-completions` on questions that SmolLM2 gets right, scored by log-likelihood and by generation.

scripts/test-clients starts the server, and runs this with the model and a scratch folder.
"""

import json
import os
import sys
from pathlib import Path

import lm_eval
from lm_eval.tasks import TaskManager

CAPITALS = {"France": "Paris", "Italy": "Rome", "Japan": "Tokyo", "Germany": "Berlin"}
CITIES = list(CAPITALS.values())


def main(model: str, folder: Path) -> None:
    data = folder / "capitals.jsonl"
    data.write_text(
        "".join(json.dumps({"country": country, "city": city}) + "\n" for country, city in CAPITALS.items())
    )
    common = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(folder)},
        "test_split": "test",
        "doc_to_text": "Spain: Madrid\nNorway: Oslo\n{{country}}:",
        "doc_to_target": "{{city}}",
    }
    choose = {"task": "choose", "output_type": "multiple_choice", "doc_to_choice": CITIES}
    generate = {
        "task": "generate",
        "output_type": "generate_until",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 8},
        "doc_to_target": " {{city}}",
    }
    results = lm_eval.simple_evaluate(
        model="local-completions",
        model_args={
            "model": model,
            "base_url": os.environ["OPENAI_BASE_URL"] + "/completions",
            "tokenizer_backend": "huggingface",
        },
        tasks=[common | choose, common | generate],
        task_manager=TaskManager(include_defaults=False),
        batch_size=4,
        torch_random_seed=None,
    )["results"]
    scores = [results["choose"]["acc,none"], results["generate"]["exact_match,none"]]
    print("accuracy by log-likelihood and by generation:", scores)
    assert scores == [1, 1], results


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
