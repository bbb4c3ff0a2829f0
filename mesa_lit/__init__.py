"""Closed-loop activation patching, and a ladder of federated world models.

The everyday names are available here. Each is imported when it is first used.
"""

lazy from .core.errors import InputError
lazy from .core.executor import Compute
lazy from .core.runner import run_study
lazy from .ladder.config import Config
lazy from .ladder.data.swm import load_swm_world
lazy from .ladder.gauge import frame_drift
lazy from .ladder.models.pretrained import load_pretrained_encoder
lazy from .ladder.own_data import load_silos
lazy from .ladder.rungs import RECOMMENDED, Rung
lazy from .ladder.sweeps import run_ablation_ladder
lazy from .ladder.training.federation import run_federated_simulation
lazy from .ladder.training.trained_model import load_model
lazy from .mesa.agents.experiments import Agent, sweep_layers
lazy from .mesa.agents.figures import (
    plot_episode_frames,
    plot_layer_sweep,
    plot_score_distributions,
    plot_score_over_time,
    record_conditions,
)
lazy from .mesa.agents.loading import load_agent
lazy from .mesa.attribution.faithfulness import compute_faithfulness
lazy from .mesa.attribution.figures import plot_faithfulness
lazy from .mesa.attribution.monitor import Monitor, fit_monitor, load_monitor
lazy from .mesa.attribution.ranking import Ranking, rank_neurons
lazy from .mesa.batteries import neuron_mediation, pca_patch, substrate_ablation, zero_ablation
lazy from .mesa.bump.policy_files import load_policy, save_policy
lazy from .mesa.engine.interventions import (
    Ablation,
    Compose,
    Interchange,
    Offset,
    SubspacePatch,
    TimeWindow,
    make_neuron_masks,
)
lazy from .mesa.gym import GymWorld
lazy from .mesa.pairs import Pair, slate
lazy from .mesa.patching.scheduling import run_interventions
lazy from .mesa.protocol import run_v34_protocol, run_v35_protocol
lazy from .mesa.sb3 import from_sb3
lazy from .mesa.zoo import zoo_pair

__version__ = "0.1.0"
__all__ = [
    # Mesa: policies and worlds
    "Pair", "zoo_pair", "slate", "Agent", "load_agent", "from_sb3", "GymWorld", "load_policy", "save_policy",
    # Mesa: experiments
    "pca_patch", "neuron_mediation", "zero_ablation", "substrate_ablation", "run_v34_protocol",
    "run_v35_protocol", "rank_neurons", "Ranking", "compute_faithfulness", "sweep_layers",
    "fit_monitor", "load_monitor", "Monitor",
    # Mesa: interventions
    "run_interventions", "make_neuron_masks", "Ablation", "Interchange", "Offset", "SubspacePatch",
    "TimeWindow", "Compose",
    # Mesa: figures
    "record_conditions", "plot_score_distributions", "plot_score_over_time", "plot_episode_frames",
    "plot_layer_sweep", "plot_faithfulness",
    # The ladder
    "load_silos", "Config", "Rung", "RECOMMENDED", "run_ablation_ladder", "frame_drift",
    "run_federated_simulation", "load_model", "load_pretrained_encoder", "load_swm_world",
    # Both
    "run_study", "Compute", "InputError",
]  # fmt: skip
