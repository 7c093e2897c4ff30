PROMPT = "Answer: "
