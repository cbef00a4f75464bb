"""Opening words from which the model writes its own prompts. Unprompted, it would ask about the same few things.

`{topic}`, `{name}` and the other fields of FILLERS are filled at random, and `{n}` with a number.
"""

import random
import re


def _split(text: str) -> tuple[str, ...]:
    """Splits the text at each `|` and line break. `\\n` stands for a line break inside an entry."""
    entries = (entry.strip() for line in text.splitlines() for entry in line.split("|"))
    return tuple(entry.replace("\\n", "\n") for entry in entries if entry)


FILLERS = {
    "topic": _split("""
        football|basketball|tennis|cricket|golf|boxing|the Olympics|a transfer between two clubs|a championship final
        an election|the prime minister|the president|parliament|a court case|a police investigation|a murder trial
        a missing child|a road accident|a house fire|a plane crash|a flood|an earthquake|a protest|immigration|taxes
        a war|the army|a peace treaty|a royal family|a celebrity wedding|a film star|a television series|a pop song
        a rock band|an album|classical music|jazz|a novel|poetry|theatre|painting|architecture|photography|fashion
        video games|chess|comic books|a superhero|a detective|a haunted house|dragons|pirates|time travel|robots
        ancient Rome|ancient Egypt|Greek myths|the Middle Ages|the Renaissance|the French Revolution|the Cold War
        the Second World War|the American Civil War|the British Empire|the constitution|civil rights|religion|the Bible
        philosophy|ethics|psychology|language|education|university|school exams|parenting|friendship|marriage|grief
        China|India|Japan|Russia|Germany|France|Italy|Spain|Brazil|Mexico|Canada|Australia|Africa|the Middle East
        London|New York|California|Texas|Scotland|the European Union|a small town|an island|rivers|mountains|deserts
        travel|hotels|hiking|cooking|baking|restaurants|coffee|wine|gardening|farming|dogs|cats|birds|whales|insects
        exercise|sleep|nutrition|cancer|vaccines|hospitals|the heart|the brain|genetics|evolution|cells|plants
        chemistry|electricity|gravity|quantum physics|thermodynamics|planets|black holes|space flight|the weather
        climate change|solar power|oil|pollution|bridges|cars|railways|ships|factories|smartphones|social media
        the internet|computer security|databases|machine learning|software design|statistics|probability|geometry
        inflation|banks|the stock market|trade|a start-up|marketing|a job interview|management|housing|insurance
        a product launch|customer service|a quarterly report|a charity|a museum|a festival|Christmas|a birthday
    """),
    "name": _split("""
        Anna|Ben|Carlos|Diana|Emma|Frank|Grace|Henry|Isabel|James|John|Kate|Liam|Maria|Mark|Mary|Mei|Noah|Olivia|Omar
        Peter|Priya|Rachel|Sam|Sarah|Tim|Tom|Victor|Wendy|Yusuf|A farmer|A teacher|A shop|A company|A school
    """),
    "things": _split("""
        apples|books|cookies|marbles|tickets|eggs|pencils|dollars|boxes|students|chairs|cards|bottles|shirts|cows|coins
    """),
    "language": _split("German|German|French|Spanish|Italian|Portuguese|Dutch|Chinese"),
    "code": _split("Python|Python|Python|Python|JavaScript|C++|Java|C|SQL|Rust|Go|Bash|HTML|TypeScript"),
    "person": _split("""
        a doctor|a lawyer|a maths teacher|a chef|a pirate|a wizard|a detective|a travel guide|an engineer|a poet
        a coach|a scientist|a historian|a therapist|a salesman|a king|an old tree|an alien|a comedian|a journalist
        Shakespeare|Albert Einstein|Napoleon|a film character|a billionaire|an interviewer|a translator|a child
    """),
    "form": _split("""
        a short story|a poem|an essay|a blog post|an email|a letter|a speech|a review|a news article|a dialogue|a song
        an outline|a report|an advertisement|a paragraph|a headline|a script|a lesson plan|a list of tips|a joke
    """),
    "style": _split("vivid|persuasive|formal|funny|concise|detailed|friendly|gripping|simple|professional"),
}

# Beginnings of a user's message, one kind of request per entry.
REQUESTS = (
    _split("""
        Write {form} about {topic}|Write {form} about {topic} that|Compose {form} on {topic}, in a {style} tone
        Draft {form} to|Write a {style}|Create {form} for|Help me write {form} about {topic}. It should|Describe a
        Could you write {form} in which|Give me {n} ideas for|I need {form} about {topic}. Please|Write|Suggest
        Rewrite this sentence to be more {style}: "|Correct the grammar of this text:\\n|Continue this story: {name}
    """),
    _split("""
        Pretend you are {person}.|You are {person}. I|Act as {person} and|Imagine that you are {person}, talking about
        Take the role of {person}. Tell me about {topic}|Speak like {person}. What|Let's play a game. You are
        Suppose you were {person}. How would you|Hi! I'm|Hello, can you|I feel|My friend|I'm planning|I have been
    """),
    _split("""
        {name} has {n} {things}.|{name} buys {n} {things} for $|{name} sells {n} {things} every day.|There are {n}
        {name} earns ${n} an hour.|{name} has twice as many {things} as|A train travels {n} miles|A box holds {n}
        {name} spends {n} minutes|The price of|{name} wants to buy|Last week, {name}|In a class of {n} students,
        {name} had {n} {things} and gave|{name} is {n} years old.|It takes {n} hours to|{name} needs {n} {things} to
    """),
    _split("""
        Solve for x:|Find the value of|What is the probability that|A triangle has|Given that f(x) =|Calculate the
        If x + y =|Prove that|What is the remainder when|Find all integers|The sum of|Here is a riddle:|If all
        {name} is taller than|Which of these does not belong:|Think step by step. If|Suppose that|Three friends
        Is this argument valid?|You are standing in|Which is more likely:|Choose the right answer and explain why.
    """),
    _split("""
        Write a {code} function that|Write a {code} program to|Implement a|How do I use {code} to|In {code}, how
        Find the bug in this code:\\n```python\\ndef|What does this {code} code do?\\n```|Given an array of integers,
        Write a function to find the|Explain the time complexity of|Build a simple web page that|Given a string,
    """),
    _split("""
        Who|Who was the|Who played|Who wrote|Who won the|When did|When was the|Where is|Where does|What is the|Which
        How many|What year did|who|who sang|who is the|when did the|when was|where did|where is the|what is the
        what was the|how many|what does|which country|I have a question about {topic}. Who|On {topic}: when
    """),
    _split("""
        Explain|Explain how|Why do|How does|What are the|What is the difference between|Compare|Discuss the|How can I
        Tell me about {topic}|Explain {topic} to|What are the main|Describe the role of {topic} in|List the|Should I
        How has {topic} changed|I am studying {topic}. Can you|In {topic}, what|Regarding {topic}, how|Design a
        What are the pros and cons of|Give examples of|Analyse the effect of {topic} on|Is it true that
    """),
    _split("""
        Translate into {language}: The|Translate this to {language}: "|How do you say in {language}: I
        Translate from German into English: Die|Translate to English: Der|Put this German text into English: Das
        Translate the German sentence into English: Im|German to English: Nach|In English, please: Es|Translate: Wir
        Translate from French into English: Le|Translate this Spanish sentence: La|Translate to English: Ein
        Classify these reviews as positive or negative:\\n1.|Convert this data to JSON:\\n|Sort this list:
        Extract the names and numbers from this text: {name}|Make a table of|Given the following data, find
    """),
)

# Beginnings of plain documents. The model continues them, and is later asked about the result.
DOCUMENTS = _split("""
    News: {topic}\\n\\nLONDON -|Report on {topic}\\n\\nWASHINGTON -|Latest news on {topic}\\n\\nOfficials said on
    Breaking: {topic}\\n\\nA {n}-year-old|Newspaper story: {topic}\\n\\nThe|Sport\\n\\nThe manager said after
    Police have|A man has been|A mother of two|The former|Encyclopedia: {topic}\\n\\nThe|A history of {topic}\\n\\nIn
    Encyclopedia: {topic}\\n\\n|Biography\\n\\n{name}|An article about {topic}\\n\\n|Notes on {topic}\\n\\n|The film
    The series premiered on|The song was released in|The city of|The season began|Interview about {topic}\\n\\n"
    Dear {name},\\n\\nI am writing about {topic}|A story about {topic}\\n\\n{name}|Review: {topic}\\n\\nI|Researchers
    Abstract\\n\\nWe study {topic}|The company reported|import|def|Die Regierung hat|Am Montag|Le gouvernement
""")

# Requests about `{passage}`. One that ends in `...` is completed by the model, as a question.
TASKS = (
    _split("""
        Summarize this article:\\n\\n{passage}|Summarize the text. {passage}|{passage}\\n\\nSummarize the above.
        Give a short summary: {passage}|{passage}\\n\\nWhat are the key points?|Write a summary of this:\\n{passage}
        Summarise in three sentences: {passage}|{passage}\\n\\nTL;DR|Sum up: {passage}|Please summarize: {passage}
    """),
    _split("""
        {passage}\\n\\nQuestion: What...|{passage}\\n\\nWho...|{passage}\\nwhen...|{passage}\\nwho...
        {passage}\\nwhat...|{passage}\\n\\nQ: When...
        Answer from the context.\\n\\nContext: {passage}\\n\\nQuestion:...|{passage}\\nwhere...|{passage}\\n\\nHow...
        Use these documents to answer.\\n{passage}\\nQuestion: Which...|{passage}\\n\\nAccording to the text, why...
    """),
    _split("""
        Extract all names, places and dates as JSON:\\n\\n{passage}|List the facts in this text:\\n{passage}
        Rewrite this in a {style} tone:\\n\\n{passage}|Fix any mistakes in this text:\\n\\n{passage}
        Translate into {language}:\\n{passage}|Translate into English: {passage}|{passage}\\n\\nPut this in a table.
        {passage}\\n\\nWhat is the sentiment, and why?|Turn this into {form}:\\n\\n{passage}|Explain this:\\n{passage}
    """),
)

FOLLOW_UPS = _split("""
    Can you|Now|What about|Why|Thanks. How|Rewrite it|Make it|What if|Please explain|Could you give|That is wrong.
    Do the same for|And|Shorten|Which|How would|Next,|Turn your answer into|I don't understand
""")

SYSTEM_PROMPTS = _split("""
    You are a helpful assistant.|You are {person}.|You are an expert on {topic}. Be {style}.|Answer briefly.
    You are a helpful assistant. Think step by step.|You are {person}. Stay in character.
""")


def fill(template: str, rng: random.Random) -> str:
    def choose(match: re.Match[str]) -> str:
        if match[1] == "n":
            return str(rng.choice([rng.randint(2, 12), rng.randint(10, 90), 10 * rng.randint(2, 30)]))
        return rng.choice(FILLERS.get(match[1], [match[0]]))

    return re.sub(r"\{(\w+)\}", choose, template)
