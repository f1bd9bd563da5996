from megalm.experiment import Analyzer


@Analyzer.register("too_long")
class TooLong(Analyzer):
    reads_predictions = True

    def __init__(self, margin: int = 0, **kwargs):
        super().__init__(**kwargs)
        self.margin = margin

    def analyze(self):
        extra = [
            len(text.split()) - len(example["target"].split()) for example, text, _ in self.predictions()
        ]
        self.log({"too_long": sum(count > self.margin for count in extra)})
