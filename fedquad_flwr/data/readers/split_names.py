"""What people call the splits, in the names of folders, files, sheets, arrays and cells."""

import re
import unicodedata
from functools import lru_cache

UNLABELLED = "unlabelled"  # not a split to train or test on, but set apart like one

WORDS = {
    "train": "train training trainval trn learn learning entrainement apprentissage entrenamiento"
    " treino treinamento addestramento обучение 训练 訓練 学習 학습 훈련",
    "val": "val valid validate validation dev development eval evaluation tune tuning validacion"
    " validacao validierung validazione валидация 验证 驗證 検証 검증",
    "test": "test testing tst holdout heldout prueba pruebas teste тест 测试 測試 テスト 테스트",
    UNLABELLED: "unlabelled unlabeled unlabel nolabel nolabels notlabelled notlabeled tolabel"
    " unannotated unsorted unclassified pred predict prediction predictions inference",
}
# Words that may stand before or after one of those, as in "training images".
FILLER = (
    "(?:s?(?:set|data|daten|satz)|sets|dataset|subset|split|fold|part|images?|imgs?|pics|pictures"
    "|photos|samples|files|folder|dir|input|list|labels|public|private|final|external|internal|集)*"
)
LONGEST = 40  # letters; a longer name is no split's
# The only names that runs stored with data.rules=1 know.
FIRST_NAMES = {"train": "train", "training": "train", "test": "test", "testing": "test"}
FIRST_NAMES |= dict.fromkeys(("val", "valid", "validation", "dev"), "val")


def words(name: str) -> list[str]:
    """The words of `Patient_ID`, `patientId` or `Patient-Nº 2`, without case or accents."""
    name = unicodedata.normalize("NFKD", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))
    name = unicodedata.normalize("NFC", re.sub("[\u0300-\u036f]", "", name))
    return re.findall(r"[^\W\d_]+", name.casefold())


@lru_cache(2**12)
def split_of(name: str, rules: int = 2) -> str | None:
    """The split that `name` can only mean, as `Training_set` or `test2` do."""
    if rules == 1:
        return FIRST_NAMES.get(name.lower())
    if len(key := "".join(words(name))) > LONGEST:
        return None
    for split, known in WORDS.items():
        if re.fullmatch(f"{FILLER}(?:{known.replace(' ', '|')}){FILLER}", key):
            return split
    return None


def split_in(name: str) -> str | None:
    """The one split that `name` mentions. `cars_test` does, but so does `test tube`."""
    found = {split_of(name)} if split_of(name) else set(map(split_of, words(name))) - {None}
    return found.pop() if len(found) == 1 else None


def splits_of(names: list[str]) -> list[str] | None:
    """What each of `names` means if they are a set of splits, like `cars_train` and `cars_test`."""
    found = [split for split in map(split_in, names) if split]
    rests = {
        tuple(w for w in words(name) if not split_of(w)) for name in names if not split_of(name)
    }
    alike = not rests or (len(rests) == 1 and len(set(found)) > 1 and "train" in found)
    return found if alike and len(found) == len(names) else None
