from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

tokenizer, model = AutoTokenizer.from_pretrained("ende-hf"), AutoModelForSeq2SeqLM.from_pretrained("ende-hf")
written = model.generate(**tokenizer(["a dog runs ."], return_tensors="pt"))
print(tokenizer.batch_decode(written, skip_special_tokens=True))
