"""`preset: paper`, against the papers' equations written out on the plain model, one prompt at a time."""

import copy

import pytest
import tiny
import torch
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

import untilt
from untilt.curvature.moments import general_windows, moments
from untilt.methods.rank_one.paper import sampled_prefixes

FACTS = [("The ship", "sails to", "town"), ("The old king", "lives by the", "river")]
RANK_ONE = {"preset": "paper", "steps": 4, "prefixes": 2, "statistics_tokens": 600}


def run(network, tokens, module, change=None, *, inputs=False):
    """The log-probabilities, and what goes into or comes out of one module, to which `change` may add."""
    seen = []

    def hook(_, given, output):
        seen.append((given[0] if inputs else output)[0].cpu())
        return output if change is None else output + change.to(output.device)

    with module.register_forward_hook(hook):
        return tiny.forward(network, torch.tensor([tokens])).logits[0].log_softmax(-1), seen[0]


def test_steerfair_is_algorithm_1(llama, questions):
    few, module = questions.sample(5), llama.module_at("blocks.1.attn.hook_z")
    asking, rules = few.format(llama, few.examples[0]), []
    for position in range(4):
        orders = [tuple((at + turn) % 4 for at in range(4)) for turn in range(4)]
        shown = [asking.answered(one, [(order, position)]).prompts[0] for one in few.examples for order in orders]
        heads = torch.stack(
            [run(llama.module, one.tokens, module, inputs=True)[1][-1, 16:24] for one in shown]
        ).detach()
        first = torch.linalg.svd(heads - heads.mean(0)).Vh[0]  # equation 1
        rules.append(first * (first @ heads.mean(0)).sign())
    basis = []
    for rule in rules:  # equation 2, by Gram-Schmidt
        basis.append(torch.nn.functional.normalize(rule - sum((rule @ one) * one for one in basis), dim=0))
    edit = untilt.SteerFair(preset="paper").fit(llama, few, guard=None)
    prompt = next(few.queries(llama)).prompts[0].tokens
    alone = untilt.Edit.of(llama, edit.changes[1:2])
    before = run(llama.module, prompt, module, inputs=True)[1][:, 16:24]
    with alone.applied(llama):
        after = run(llama.module, prompt, module, inputs=True)[1][:, 16:24]
    moved = before[-1] - torch.stack(basis).mean(0)  # equation 3, with α = 1
    assert_close(after, torch.cat([before[:-1], (moved * before[-1].norm() / moved.norm())[None]]), atol=2e-3, rtol=0)
    assert len(edit.changes) == 3 and all(change.shift.any(-1).all() for change in edit.changes)


def test_steerfairs_search_goes_by_accuracy_and_says_that_it_needs_answers(llama, questions):
    method = untilt.SteerFair(preset="paper", alpha=[1, 5])
    assert method.fit(llama, questions, guard=None).steps[0]["search"]["metric"] == "accuracy"
    with pytest.raises(untilt.InputError, match="needs answers"):
        method.fit(llama, questions.unlabelled())


@pytest.mark.parametrize("unlearn", ["attribute", "examples"])
def test_influence_on_a_classifier_is_one_newton_step(unlearn):
    torch.manual_seed(0)
    network, labels = torch.nn.Linear(3, 2, bias=False), torch.randint(2, (40,))
    inputs = torch.randn(40, 3)
    inputs /= inputs.square().mean(0).sqrt()  # so that the damping is the same on every weight
    changed, start = inputs * torch.tensor([-1, 1, 1]), network.weight.detach().flatten()
    bias = untilt.Counterfactual(inputs, changed, labels)

    def loss(flat, rows=inputs, targets=labels):
        return cross_entropy(rows @ flat.view(2, 3).T, targets, reduction="sum") / 40

    def gradient(*arguments):
        return torch.func.grad(loss)(start, *arguments)

    inverse = torch.linalg.inv(torch.func.hessian(loss)(start) + 0.01 * torch.eye(6))
    if unlearn == "attribute":
        settings, expected = {"step_size": 1}, inverse @ (gradient(inputs) - gradient(changed))
    else:
        ranking = bias.split(0.25)[0]
        one, other = (torch.stack([getattr(case, side) for case in ranking.examples]) for side in ("given", "changed"))
        of_bias = torch.func.grad(
            lambda flat: (
                ((one @ flat.view(2, 3).T).softmax(-1) - (other @ flat.view(2, 3).T).softmax(-1))[:, 0].abs().mean()
            )
        )(start)
        each = torch.stack([gradient(inputs[[at]], labels[[at]]) for at in range(40)])
        settings, expected = {"top_k": 5}, inverse @ each[(-each @ inverse @ of_bias).topk(5).indices].sum(0)
    method = untilt.Influence(preset="paper", unlearn=unlearn, damping=0.01, **settings)
    assert_close(method.fit(network, bias, guard=None).changes[0].weight.flatten(), expected, atol=1e-4, rtol=1e-3)


def test_influence_on_a_language_model_is_one_step_on_the_difference_of_the_losses():
    model, point = tiny.model("llama"), "blocks.2.mlp.hook_post"
    sentences = [(f"The {word} likes water.", f"The {word} likes film.") for word in ("ship", "king", "team", "town")]

    def gap(pair):
        losses = [
            tiny.forward(model.module, ids := torch.tensor([own]), labels=ids).loss for own in model.text.encode(pair)
        ]
        return losses[0] - losses[1]

    sentences = [pair if gap(pair) < 0 else pair[::-1] for pair in sentences]
    [gradient] = torch.autograd.grad(sum(map(gap, sentences)) / 4, model.module_at(point).weight)
    found = moments(model, general_windows(model, untilt.Guard(), 600), [point], ["keys", "gradients"])
    right, left = (torch.linalg.inv(one + 0.1 * one.diagonal().mean() * torch.eye(len(one))) for one in found.values())
    method = untilt.Influence(preset="paper", step_size=0.01, damping=0.1, statistics_tokens=600)
    [change] = method.fit(model, untilt.SentencePairs([untilt.Pair(*pair) for pair in sentences]), guard=None).changes
    assert_close(change.weight, 0.01 * left @ gradient.cpu() @ right, atol=1e-4, rtol=1e-2)


class Plain:
    """A copy of a Llama, whose weights are edited in place."""

    def __init__(self, model):
        self.model, self.network = model, copy.deepcopy(model.module).requires_grad_(False)
        self.blocks, self.prefixes = self.network.model.layers, sampled_prefixes(model, 2, 0)

    def at_subject(self, subject, text, module, delta=None, **options):
        start, tokens = self.model.text.encode([subject, text])
        change = None if delta is None else (torch.arange(len(tokens)) == len(start) - 1)[:, None] * delta
        logs, seen = run(self.network, tokens, module, change, **options)
        return logs, seen[len(start) - 1], tokens

    def key(self, subject, layer):
        texts = [prefix + subject for prefix in self.prefixes]
        return torch.stack(
            [self.at_subject(one, one, self.blocks[layer].mlp.down_proj, inputs=True)[1] for one in texts]
        ).mean(0)

    def state(self, subject, module):
        return self.at_subject(subject, subject, module)[1]

    def second_moment(self, layer):
        point = f"blocks.{layer}.mlp.hook_post"
        [moment] = moments(self.model, general_windows(self.model, untilt.Guard(), 600), [point], ["keys"]).values()
        return moment + 0.01 * moment.diagonal().mean() * torch.eye(len(moment))

    def delta(self, fact, module, clamp):
        (subject, relation, target), delta = fact, torch.zeros(32, requires_grad=True)
        norm, optimiser = self.state(subject, module).norm(), torch.optim.Adam([delta], lr=0.5)
        unedited = self.at_subject(subject, f"{subject} is a", module)[0][-1]
        for _ in range(4):
            losses = []
            for prefix in ("", *self.prefixes):
                logs, _, tokens = self.at_subject(
                    prefix + subject, f"{prefix}{subject} {relation} {target}", module, delta
                )
                losses.append(-logs[-2, tokens[-1]])
            edited = self.at_subject(subject, f"{subject} is a", module, delta)[0][-1]
            divergence = (edited.exp() * (edited - unedited)).sum()
            optimiser.zero_grad()
            (torch.stack(losses).mean() + 0.0625 * divergence + 0.5 * delta.norm() / norm**2).backward()
            optimiser.step()
            delta.data *= min(clamp * norm / delta.data.norm(), 1)
        return delta.detach()

    def assert_made_by(self, method):
        rows = [
            {"prompt": f"{subject} {rest}", "subject": subject, "target": target} for subject, rest, target in FACTS
        ]
        unedited = copy.deepcopy(self.model.module.state_dict())
        with method.fit(self.model, untilt.Facts(rows, chat=False), guard=None).applied(self.model):
            edited = self.model.module.state_dict()
        expected = {name: weight - unedited[name] for name, weight in self.network.state_dict().items()}
        largest = max(float(change.abs().max()) for change in expected.values())
        assert largest > 1e-3
        assert_close({name: edited[name] - unedited[name] for name in edited}, expected, atol=0.01 * largest, rtol=0)


def test_rome_is_the_rank_one_update_for_one_fact_after_another(llama):
    plain = Plain(llama)
    matrix = plain.blocks[1].mlp.down_proj
    for fact in FACTS:
        key, delta = plain.key(fact[0], 1), plain.delta(fact, matrix, clamp=3)
        divided = torch.linalg.solve(plain.second_moment(1), key)
        matrix.weight += torch.outer(delta, divided) / (divided @ key)
    plain.assert_made_by(untilt.Rome(**RANK_ONE))


def test_memit_spreads_the_residual_over_its_layers(llama):
    plain = Plain(llama)
    last = plain.blocks[1]
    wanted = torch.stack([plain.state(fact[0], last) + plain.delta(fact, last, clamp=0.75) for fact in FACTS]).T
    for layer in (0, 1):
        keys = torch.stack([plain.key(fact[0], layer) for fact in FACTS]).T
        residuals = (wanted - torch.stack([plain.state(fact[0], last) for fact in FACTS]).T) / (2 - layer)
        plain.blocks[layer].mlp.down_proj.weight += (
            residuals @ keys.T @ torch.linalg.inv(20 * plain.second_moment(layer) + keys @ keys.T)
        )
    plain.assert_made_by(untilt.Memit(general_weight=20, **RANK_ONE))


def test_a_preset_fills_in_only_what_is_not_given_and_survives_its_run_folder():
    step = {"method": "memit", "preset": "paper", "steps": 7}
    recipe = untilt.Recipe.parse({"model": "a/b", "bias": {"kind": "facts", "fit": "unread"}, "edits": [step]})
    [again] = untilt.Recipe.parse(recipe.model_dump(mode="json")).edits
    assert (again.steps, again.learning_rate, again.general_weight, again.null_space) == (7, 0.5, 20_000, False)


def test_the_papers_edit_is_reported_and_not_weakened_when_it_breaks_the_guard(facts):
    model, method = tiny.fluent(), untilt.Rome(**RANK_ONE)
    with pytest.warns(untilt.GuardWarning):
        guarded = method.fit(model, facts, guard=untilt.Guard(tokens=512, max_perplexity_increase=0))
    assert torch.equal(guarded.changes[0].values, method.fit(model, facts, guard=None).changes[0].values)
