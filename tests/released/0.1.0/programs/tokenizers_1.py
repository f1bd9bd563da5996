from data_utils import load_tokenizer, train_tokenizer

texts = {"en": ["the cat sat on the mat"], "de": ["die Katze saß auf der Matte"]}
tokenizer, report = train_tokenizer(texts, 280, langs=["en", "de"])
tokenizer.save("tokenizer")

tokenizer = load_tokenizer("tokenizer")
ids = [*tokenizer.encode("the Katze"), tokenizer.eod_id]
assert tokenizer.decode(ids) == "the Katze</s>"
assert tokenizer.decode(ids, skip_special=True) == "the Katze"
