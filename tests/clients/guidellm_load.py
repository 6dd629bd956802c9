"""A short guidellm load. scripts/test-clients starts the server, and runs this with the model and a scratch folder."""

import json
import os
import subprocess
import sys
from pathlib import Path

REQUESTS, OUTPUT_TOKENS = 8, 16


def main(model: str, folder: Path) -> None:
    target = os.environ["OPENAI_BASE_URL"].removesuffix("/v1")
    options = {
        "--backend": f"kind=openai_http,target={target},model={model},api_key={os.environ['OPENAI_API_KEY']}",
        "--profile": "kind=concurrent,streams=4",
        "--constraint": f"kind=max_requests,count={REQUESTS}",
        "--data": f"kind=synthetic_text,prompt_tokens=48,output_tokens={OUTPUT_TOKENS}",
    }
    command = [str(Path(sys.executable).with_name("guidellm")), "run", "--disable-progress"]
    subprocess.run(command + [word for option in options.items() for word in option], cwd=folder, check=True)

    requests = json.loads((folder / "benchmarks.json").read_text())["benchmarks"][0]["requests"]
    assert not requests["errored"], requests["errored"][0]["info"]
    lengths = [request["output_tokens"] for request in requests["successful"]]
    assert lengths == [OUTPUT_TOKENS] * REQUESTS, lengths


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
