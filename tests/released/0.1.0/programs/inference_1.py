import megalm

model = megalm.load("runs/demo")
print(model.generate("def ", max_new_tokens=20, top_k=40, seed=1))
