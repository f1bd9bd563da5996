from megalm.cli import main

main(command="pretrain-nmt")
