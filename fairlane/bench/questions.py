"""Everyday chat prompts, for measuring what depends on real text, such as speculative decoding."""

QUESTIONS = (
    "Why do leaves change colour in autumn?",
    "Write a short email to my landlord about a leaking kitchen tap.",
    "Write a Python function that checks whether two words are anagrams.",
    "What is the difference between a bond and a share?",
    "Give me a simple recipe for lentil soup.",
    "A train covers 180 km in two and a half hours. What is its average speed? Show your steps.",
    "Tell me a short story about a lighthouse keeper who finds a message in a bottle.",
    "I keep waking up at night. What could I change in my evening routine?",
    "Summarize the causes of the French Revolution.",
    "How does a password manager keep my passwords safe?",
    "Suggest names for a small bakery, and say why each would work.",
    "Explain what an SQL join is, with an example.",
)
