class Base:
    def ask(self, text):
        with open("calls", "a") as calls:
            calls.write("call\n")
        return text.upper()


class Client(Base):
    def __init__(self, settings):
        self.settings = settings

    def ask(self, text):
        return f"{self.settings['model']}: {super().ask(text)}"
