"""About 2,000 tokens of varied, invented text, on which 4-bit weights are calibrated."""

PASSAGES = (
    """The ferry was late again, so Marta bought two coffees and carried them down to the end of the pier. Her brother \
had not moved. "You could have phoned," she said. "Eleven years, Tom. I thought you were dead."
He took the cup without looking at her. "I wrote once."
"A postcard of a lighthouse!"
Gulls were fighting over something in the mud. It had rained all night, and the town behind them smelled of diesel and \
wet rope. She wanted to be angry, had rehearsed it on the train, but he looked so much like their father that the \
words would not come. When the horn finally sounded, neither of them stood up.
"Is the house still there?" he asked.
"Most of it. The roof went in the storm, and I sold the piano to pay for the slates. Mrs. O'Neill has the key. You'll \
have to sleep in the kitchen, and don't expect me to cook."
For the first time that morning, he laughed.""",
    """Photosynthesis is the process by which plants, algae and some bacteria convert light into chemical energy. In \
the chloroplast, pigments absorb photons and use them to split water (H2O), releasing oxygen; the resulting ATP and \
NADPH then drive the fixation of carbon dioxide. Its efficiency rarely exceeds 3-6%.

== History ==
Between 1840 and 1875 the population of the valley tripled, largely because the railway made it profitable to export \
coal. The provincial government, fearing unrest, granted a limited franchise in 1868. Historians disagree about \
whether the reform delayed the general strike or provoked it.

Abstract. We followed 1,204 patients (mean age 57.3 years) with type 2 diabetes for 36 months. Compared with placebo, \
treatment lowered systolic blood pressure by 4.1 mmHg (95% CI, 2.7 to 5.5; p < 0.001). However, these results should \
be interpreted with caution, since adherence was self-reported.""",
    '''import json
from collections import defaultdict

def group_orders(path: str, minimum: float = 0.0) -> dict[str, list]:
    """Return each customer's orders, largest first."""
    groups = defaultdict(list)
    with open(path, encoding="utf-8") as f:
        for line in f:
            order = json.loads(line)
            if order["total"] >= minimum:  # skip refunds
                groups[order["customer_id"]].append(order)
    return {k: sorted(v, key=lambda o: -o["total"]) for k, v in groups.items()}

static int find(const int *a, size_t n, int key) {
    for (size_t i = 0; i < n; ++i) if (a[i] == key) return i;
    return -1;
}

const response = await fetch(`/api/users/${id}`);
SELECT name, COUNT(*) FROM visits WHERE year > 2019 GROUP BY name;
$ git commit -m "Fix crash on empty input"''',
    """system
You are a helpful assistant. Answer clearly and briefly.
user
My bread keeps coming out dense. What am I doing wrong?
assistant
Dense bread usually has one of three causes:

1. **Old yeast.** Stir a teaspoon into warm water with a little sugar. If it doesn't foam in 10 minutes, replace it.
2. **Too much flour.** Weigh it rather than using cups: 500 g needs about 350 ml of water.
3. **A short rise.** Wait until the dough has doubled, however long that takes.

Would you like a simple recipe to start from?
user
No thanks. Can you write a polite email asking my manager for Friday off?
assistant
Of course! Here is a draft:

Dear Ms. Chen,

I would like to take this Friday, 14 March, as leave. The quarterly report will be finished by Thursday, and Ahmed has \
agreed to cover my meetings. Please let me know if that causes any difficulty.

Best regards,
Sam""",
    r"""Problem: A tank holds 240 litres. One pipe fills it in 6 hours and another drains it in 10. How long does it
take to fill with both open?

Solution: The net rate is 240/6 - 240/10 = 40 - 24 = 16 litres an hour, so the answer is 240 / 16 = 15 hours.

Theorem. If $f$ is continuous on $[a, b]$ and $f(a) < 0 < f(b)$, then there exists $c$ such that $f(c) = 0$.
Proof. Let $S = \{x : f(x) \le 0\}$ and take $c = \sup S$. Suppose, for contradiction, that $|f(c)| = \epsilon > 0$.

Which of the following is a prime number? (A) 21 (B) 33 (C) 47 (D) 91
Answer: C

| Region | Sales | Change |
|---|---|---|
| North | $18,250 | +7.5% |
| South | $9,630 | -2.1% |""",
    """The city council voted 7-2 on Tuesday to close the old bridge to cars, despite objections from shop owners who \
say the move will cost jobs. "We can't keep patching it forever," the mayor told reporters. Shares in the contractor \
fell sharply after the announcement, and the central bank is expected to leave interest rates unchanged.

United equalised in the 89th minute, but lost on penalties for the second season running.

Honestly? I wanted to love these headphones. The sound is great and the battery lasts all week, but they hurt my ears \
after an hour, and support never answered. 2/5, wouldn't buy again :(

The Tenant shall not assign this Agreement without the prior written consent of the Landlord, which shall not be \
unreasonably withheld. To reset the device, hold the power button for five seconds, then open Settings > Network and \
select your connection. If an error is reported, the previous configuration is restored automatically.""",
    """Why do we trust our memories? Each time we recall an event we rebuild it, and what we believe today shapes what \
we think we saw. Children learn this slowly. A good teacher therefore asks not only what a student knows, but how they \
came to know it, and whether some other explanation would fit the same facts. Societies face a similar task: their \
laws, religions, music and art are ways of deciding what deserves to be remembered.

A computer has the opposite problem. An operating system divides memory into pages, and a program may use an address \
only if it has been mapped. When a function is called, its arguments and local variables are placed on the stack; \
objects that must outlive the call are allocated separately, and are freed once nothing refers to them. For example, a \
list can be shared by several threads, provided that each one takes a lock before changing it.""",
    """Le marché ouvre à sept heures, mais les meilleurs fromages sont déjà vendus quand j'arrive.
Mañana vamos a visitar a mis abuelos, que viven en un pueblo cerca de la montaña.
Der Zug nach München fällt heute leider aus; bitte beachten Sie die Durchsagen.
Não sei se vou conseguir terminar o trabalho antes do jantar.
Вчера весь день шёл снег, и мы остались дома.
今天天气很好。我们一起去公园散步吧。
駅までの道を教えてください。
Translate into English: "Dove si trova la biblioteca?" Where is the library?
<div class="card"><a href="/about">About us</a></div> {"id": 42, "active": true, "tags": ["new"]}""",
)
