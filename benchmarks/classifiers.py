"""`influence` with default settings on Adult and Colored MNIST, as Markdown."""

import gzip
import time
from itertools import product

import pandas
import torch
from common import parser

import untilt

ADULT_COLUMNS = ["age", "work", "weight", "education", "years", "marital", "job", "relationship", "race", "sex"]
ADULT_COLUMNS += ["gain", "loss", "hours", "country", "income"]


def train(network, inputs, labels, epochs, rate):
    optimiser = torch.optim.Adam(network.parameters(), lr=rate)
    for _ in range(epochs):
        for chosen in torch.randperm(len(inputs)).split(256):
            torch.nn.functional.cross_entropy(network(inputs[chosen]), labels[chosen]).backward()
            optimiser.step()
            optimiser.zero_grad()
    return network


def row(name, network, fit, test):
    before, started = untilt.measure(network, test), time.perf_counter()
    edit = untilt.Influence().fit(network, fit)
    seconds = time.perf_counter() - started
    with edit.applied(network):
        after = untilt.measure(network, test)
    accuracy = f"{before['accuracy']:.2f} → {after['accuracy']:.2f}"
    bias = f"{before['counterfactual_bias']:.4f} → {after['counterfactual_bias']:.4f}"
    print(f"| {name} | {len(fit):,} | {accuracy} | {bias} | {seconds:.2f} |", flush=True)


def adult(folder, development):
    """Logistic regression on standardised numbers and one-hot categories. Race is white or not."""
    options = {"names": ADULT_COLUMNS, "skipinitialspace": True, "comment": "|"}
    tables = [pandas.read_csv(folder / name, **options) for name in ("adult.data", "adult.test")]
    seen, unseen = (table.assign(race=table.race.where(table.race == "White", "Other")) for table in tables)
    if development:
        seen, unseen = seen[:-8000], seen[-8000:]
    features = pandas.get_dummies(seen.drop(columns="income"), dtype=float)
    numbers = seen.select_dtypes("number").columns

    def encode(table):
        encoded = pandas.get_dummies(table.drop(columns="income"), dtype=float).reindex(
            columns=features.columns, fill_value=0.0
        )
        encoded[numbers] = (encoded[numbers] - features[numbers].mean()) / features[numbers].std()
        return torch.tensor(encoded.to_numpy(), dtype=torch.float32)

    def labels(table):
        return torch.tensor(table.income.str.startswith(">").to_numpy()).long()

    network = train(torch.nn.Linear(features.shape[1], 2), encode(seen), labels(seen), epochs=20, rate=0.005)
    for column in ("sex", "race"):
        parts = (seen.sample(500, random_state=torch.initial_seed()), unseen)
        row(
            f"Adult, {column}",
            network,
            *(untilt.Counterfactual.flipping(part, column, encode, labels(part)) for part in parts),
        )


def colored_mnist(folder, development):
    """Each class has its own colour in most training digits. Counterfactuals and test digits get a random one."""

    def read(prefix):
        images, labels = (
            bytearray(gzip.decompress(next(folder.glob(f"{prefix}-{part}*")).read_bytes()))
            for part in ("images", "labels")
        )
        return torch.frombuffer(images, dtype=torch.uint8)[16:].view(-1, 1, 28, 28) / 255, torch.frombuffer(
            labels, dtype=torch.uint8
        )[8:].long()

    (digits, labels), (test_digits, test_labels) = read("train"), read("t10k")
    if development:
        digits, labels, test_digits, test_labels = digits[:-5000], labels[:-5000], digits[-5000:], labels[-5000:]
    palette = torch.tensor([*product((0, 1), repeat=3), (1, 0.5, 0), (0.5, 0, 1), (0, 1, 0.5)])[1:]

    def painted(images, colours):
        return images * palette[colours][:, :, None, None]

    def pairs(images, colours, classes):
        others = (colours + torch.randint_like(colours, 1, 10)) % 10
        return untilt.Counterfactual(painted(images, colours), painted(images, others), classes)

    test = pairs(test_digits, torch.randint_like(test_labels, 10), test_labels)
    for ratio in (0.995, 0.99, 0.95):
        colours = torch.where(
            torch.rand(len(labels)) < ratio, labels, (labels + torch.randint_like(labels, 1, 10)) % 10
        )
        layers = [part for size in (2352, 100, 100) for part in (torch.nn.Linear(size, 100), torch.nn.ReLU())]
        network = torch.nn.Sequential(torch.nn.Flatten(), *layers, torch.nn.Linear(100, 10))
        train(network, painted(digits, colours), labels, epochs=10, rate=0.001)
        row(f"Colored MNIST, {ratio}", network, pairs(digits[:5000], colours[:5000], labels[:5000]), test)


options = parser(__doc__)
options.add_argument("--development", action="store_true", help="test on a part of the training files instead")
options.add_argument("--seed", type=int, default=0)
arguments = options.parse_args()
torch.manual_seed(arguments.seed)
print("| | pairs | accuracy | counterfactual bias | seconds |\n" + "| --- " * 5 + "|")
adult(arguments.data / "adult", arguments.development)
colored_mnist(arguments.data / "mnist", arguments.development)
