"""The token estimate, against real tokenizers, on scripts other than the Latin one."""

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from prefixbench.core.estimate import estimate_tokens

TEXTS = {
    "chinese": "服务器在收到请求之后会先查找缓存。如果系统提示里的时间每次都不一样就要重新计算整段历史。",
    "japanese": "サーバーは要求を受け取ると、まずキャッシュを探します。時刻が変わると履歴を計算し直します。",
    "russian": "Получив запрос, сервер ищет начало в кэше. Если время меняется, историю надо считать заново. ",
}


# Tokenizers differ widely on these scripts: one was trained on English, and the other on a hundred languages.
@pytest.mark.parametrize("model", ["HuggingFaceTB/SmolLM2-135M-Instruct", "FacebookAI/xlm-roberta-base"])
def test_the_estimate_is_within_a_factor_of_two(model):
    tokenizer = Tokenizer.from_file(hf_hub_download(model, "tokenizer.json"))
    for language, sentences in TEXTS.items():
        for text in (sentences, sentences * 200):  # long text is counted by sample
            ratio = estimate_tokens(text) / len(tokenizer.encode(text, add_special_tokens=False))
            assert 0.5 < ratio < 2, language
