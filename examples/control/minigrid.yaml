# Fetch a key, open a door and reach the goal, from a 7 by 7 image. Needs: pip install minigrid
output: ../../runs/minigrid
control:
  env: minigrid:MiniGrid-DoorKey-5x5-v0
