import gymnasium
from stable_baselines3 import PPO

from mesa_lit.mesa.batteries import pca_patch, substrate_ablation, zero_ablation
from mesa_lit.mesa.figures import dissociation_figure
from mesa_lit.mesa.gym import GymWorld
from mesa_lit.mesa.pairs import Pair, slate
from mesa_lit.mesa.sb3 import from_sb3

model = PPO("MlpPolicy", "CartPole-v1", n_steps=512, batch_size=128, learning_rate=1e-3, seed=0)
early = from_sb3(model.learn(512))
late = from_sb3(model.learn(6_000))

pair = Pair(protected=late, collapsed=early, world=GymWorld("CartPole-v1"), basis_seeds=slate(16))
battery = zero_ablation(pair, slate(4), top_k=8)
sets = {
    name: substrate_ablation(pair, slate(16, start=20000), battery.critical_set(name), name)
    for name in ("pc", "cp")
}
dissociation_figure({"P→C set": sets["pc"], "C→P set": sets["cp"]});

patch = pca_patch(pair, slate(16))
assert patch.per_seed.protected_score.mean() > patch.per_seed.collapsed_score.mean()
patch.aggregate

pair.layer, pair.layers[0]

world = GymWorld(
    lambda copies: gymnasium.make_vec("CartPole-v1", copies, "sync", max_episode_steps=100),
    score=lambda ending: abs(ending.observation[2]),
    score_name="final_angle",
)
pca_patch(Pair(late, early, world, basis_seeds=slate(8)), slate(3)).per_seed.filter(
    regex="seed|^(protected|collapsed)"
)
