from mesa_lit.core.notes import say
from mesa_lit.core.settings import HOME

say(f"```ini\n{(HOME / 'settings.ini').read_text()}```")

from mesa_lit.mesa.batteries import pca_patch
from mesa_lit.mesa.pairs import slate
from mesa_lit.mesa.zoo import zoo_pair

pca_patch(zoo_pair("cliff"), slate(16)).aggregate
