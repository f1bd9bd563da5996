from transformers import pipeline

print(pipeline("text-generation", "notes-hf")("The", max_new_tokens=30)[0]["generated_text"])
